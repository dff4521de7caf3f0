"""RUN/summary.json as types. The file, the terminal, the report and Python all read this."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer

from acclimate.runs.files import FORMAT_VERSION

Word = Literal["helped", "hurt", "unsure"]
Role = Literal["baseline", "adapted"]
"""The source-only model, and the best adapted candidate."""
Range = tuple[float, float]


class Section(BaseModel):
    """A field with a default may be absent from an earlier release's run."""

    model_config = ConfigDict(frozen=True)

    def changed(self, **fields: Any) -> Self:
        return type(self)(**dict(self) | fields)

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    @model_serializer(mode="wrap")
    def _without_absent(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Programs test for a part with `in`, so one that defaults to None is left out."""
        fields = type(self).model_fields
        return {
            name: value
            for name, value in dump(self).items()
            if value is not None or fields[name].is_required()
        }


class Estimate(Section):
    accuracy: float
    interval: Range


class Counts(Section):
    source: int
    target: int


class DecisionRule(Section):
    """The metric, and how the delivered model's probabilities become a label."""

    metric: str
    positive: str | None
    threshold: float | None
    weights: tuple[float, ...] | None
    held_out: dict[str, Any] | None
    """The source-only model's scores, as `evaluate` gives them, unless accuracy tells all."""


BY_ACCURACY = DecisionRule(
    metric="accuracy", positive=None, threshold=None, weights=None, held_out=None
)


class OwnModel(Section):
    """Of the user's model, whose predictions stand in for the source-only model's."""

    disagreement: float
    has_probabilities: bool


class AuditedMetric(Section):
    """The figures are None if the labels lack a class that the metric needs."""

    name: str
    positive: str | None
    score: float | None
    interval: Range | None
    gain: float | None
    gain_interval: Range | None


class Audit(Section):
    verdict: Word
    gain: float
    gain_interval: Range
    accuracy: float
    accuracy_interval: Range
    accuracies: dict[Role, Estimate] = {}
    other_share: float = 0
    other_interval: Range = (0, 1)
    labelled: int
    too_few: bool = False
    reasons: list[str]
    metric: AuditedMetric | None = None
    stored: int = 0
    remaining: int = 0


class Judgement(Section):
    """What is claimed about adapting, and about the delivered model's accuracy."""

    verdict: Word
    estimated_accuracy: float
    estimated_interval: Range
    reasons: list[str]
    assumptions: str


class Update(Section):
    parent: str
    labels: int


class Summary(Judgement):
    format_version: int = FORMAT_VERSION
    delivered: Role
    choice: str = ""
    """One sentence on which model is delivered, and why."""
    rehearsal: dict[str, dict[str, float]] = {}
    """Each validated candidate's gain over the source-only model, by scenario."""
    models: dict[Role, str]
    """Each one's folder under models/."""
    estimates: dict[Role, Estimate]
    signals: dict[str, float]
    source_accuracy: float
    classes: list[str]
    source_shares: list[float]
    unknown_share: float | None
    decision: DecisionRule = BY_ACCURACY
    counts: Counts
    skipped: dict[str, dict[str, str]]
    versions: dict[str, str]
    seconds: float
    own_model: OwnModel | None = None
    audit: Audit | None = None
    before_audit: Judgement | None = None
    cross_validated: int | None = None
    """The number of target labels on which an update's figures were cross-validated."""
    update: Update | None = None

    @property
    def delivered_name(self) -> str:
        return self.models[self.delivered]

    @property
    def measured(self) -> Audit | None:
        """The audit, if it has enough labels to go by."""
        return None if self.audit is None or self.audit.too_few else self.audit
