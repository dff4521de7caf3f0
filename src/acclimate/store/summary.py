"""RUN/summary.json as types. The file, the terminal, the report and Python all read this."""

import math
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer

from acclimate.data.faults import DataFault as DataFault
from acclimate.files import FORMAT_VERSION

Word = Literal["helped", "hurt", "unsure"]
Role = Literal["baseline", "adapted"]
"""The model to beat, which is usually the source-only model, and the best adapted candidate."""
Range = tuple[float, float]
LEVEL = 0.05
"""The chance that an interval from labels misses, or that a test for a shift is a false alarm."""
ABSENT = math.nan
"""For a figure that belongs to another task: an accuracy where the label is a number, say."""


def _is_absent(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


class Section(BaseModel):
    """A part of a stored file. A field with a default may be absent from the file."""

    model_config = ConfigDict(frozen=True)

    def changed(self, **fields: Any) -> Self:
        return type(self)(**dict(self) | fields)

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    @model_serializer(mode="wrap")
    def _without_absent(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out optional fields with no value, since programs test for them with `in`."""
        fields = type(self).model_fields
        return {
            name: value
            for name, value in dump(self).items()
            if fields[name].is_required() or not _is_absent(getattr(self, name))
        }


class Estimate(Section):
    """A model's accuracy on the target, or its error, with an interval."""

    accuracy: float = ABSENT
    error: float = ABSENT
    """The mean absolute error, where the label is a number."""
    interval: Range

    @property
    def stated(self) -> dict[str, Any]:
        """The same under the keys that it has in a summary, or in a monitored batch."""
        return {f"estimated_{name}": value for name, value in self.as_dict().items()}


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
    """The source-only model's scores, as `evaluate` gives them, unless accuracy is enough."""


BY_ACCURACY = DecisionRule(
    metric="accuracy", positive=None, threshold=None, weights=None, held_out=None
)


class UserModel(Section):
    """About the user's model, where that is the baseline and is known by its predictions alone."""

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
    positives: int | None = None
    """How many of the labels are of the positive class."""


class Audit(Section):
    """What the user's labels for a sample of the target show."""

    verdict: Word
    gain: float | None
    """In the run's metric, and positive if the adapted model is better. None if it is unknown."""
    gain_interval: Range | None
    assumptions: str | None = None
    """What the intervals assume. None if they hold without any condition."""
    error: float = ABSENT
    error_interval: Range | None = None
    errors: dict[Role, Estimate] | None = None
    recalibrated: bool | None = None
    """Whether a number's intervals now come from these labels."""
    accuracy: float = ABSENT
    accuracy_interval: Range | None = None
    accuracies: dict[Role, Estimate] = {}
    candidates: dict[str, Estimate] = {}
    """The adapted models that the run did not keep, by the way in which each adapts."""
    commonest: dict[str, float] | None = None
    """The commonest class among the labels, with its share of the target."""
    other_share: float = 0
    other_interval: Range = (0, 1)
    labelled: int
    cannot_tell: int = 0
    """How many other items the labeller answered with "cannot tell"."""
    too_few: bool = False
    reasons: list[str]
    metric: AuditedMetric | None = None
    stored: int = 0
    remaining: int = 0
    settled: bool | None = None
    more_labels: int | None = None
    """About how many more labels would decide which model is better."""

    @property
    def estimate(self) -> Estimate:
        """What was measured of the delivered model."""
        interval = self.error_interval or self.accuracy_interval
        assert interval
        return Estimate(accuracy=self.accuracy, error=self.error, interval=interval)


class Judgement(Section):
    """What is claimed about adapting, and about the delivered model's accuracy or error."""

    verdict: Word
    chance_helped: float | None
    """The chance that the adapted model beats the source-only one. None if nothing was adapted."""
    estimated_accuracy: float = ABSENT
    estimated_error: float = ABSENT
    estimated_interval: Range
    reasons: list[str]
    assumptions: str


class Update(Section):
    parent: str
    labels: int


class GroupScore(Section):
    """Each model's accuracy, or its mean absolute error, on a held-out group of the source."""

    name: str
    items: int
    baseline: float
    adapted: float | None


class TargetGroup(Section):
    name: str
    items: int
    adapter: str | None
    """None if it gets the source-only model."""
    estimates: dict[Role, Estimate]


class Groups(Section):
    held_out: list[GroupScore] = []
    adapter: str | None = None
    """The one whose scores `held_out` has."""
    target: list[TargetGroup] = []


class ViewFamily(Section):
    name: str
    kept: bool
    source_gain: float
    """The gain in nearest-class-mean accuracy on the source, with a map from this family alone."""
    gap_left: float
    """The share of the gap between the domains' means that such a map leaves."""


class StageEffect(Section):
    """What a stage changed on the target, measured without the target's labels."""

    name: str
    relabelled: float
    """The share of labels that differ from the stage before."""
    view_agreement: float
    """How often a view of an item gets the item's own label."""
    neighbour_agreement: float
    """How much more often than by chance similar items share a label."""


class ContrastiveFindings(Section):
    families: list[ViewFamily]
    strength: float
    stages: list[StageEffect]


class Summary(Judgement):
    """The whole of summary.json."""

    format_version: int = FORMAT_VERSION
    task: str = "classification"
    delivered: Role
    choice: str = ""
    """One sentence on which model is delivered, and why."""
    rehearsal: dict[str, dict[str, float]] = {}
    """Each candidate's gain over the source-only model under each simulated shift."""
    models: dict[Role, str]
    """Each one's folder under models/."""
    estimates: dict[Role, Estimate]
    signals: dict[str, float]
    source_accuracy: float = ABSENT
    source_error: float = ABSENT
    level: float = ABSENT
    """The share of true values that a number's intervals are meant to hold."""
    source_labels: dict[str, float] | None = None
    """The extremes and quartiles of the source's labels, if they are numbers."""
    on_labels: dict[str, Any] | None = None
    """The scores of a model of a number on the user's labels, as `evaluate` gives them."""
    classes: list[str] = []
    source_shares: list[float] = []
    unknown_share: float | None
    notices: list[str] | None = None
    """Warnings about how the labels and columns were read."""
    data_faults: list[DataFault] = []
    """The target's faults."""
    decision: DecisionRule = BY_ACCURACY
    counts: Counts
    skipped: dict[str, dict[str, str]]
    versions: dict[str, str]
    seconds: float
    contrastive: ContrastiveFindings | None = None
    """If the adapted model came from contrastive learning on a frozen encoder's views."""
    groups: Groups | None = None
    """The source's and the target's sites, subjects or periods, one by one."""
    own_model: UserModel | None = None
    own_estimator: str | None = None
    """The class of the user's estimator, where that is the baseline."""
    own_network: str | None = None
    """The architecture of the user's network, where that is the baseline."""
    audit: Audit | None = None
    before_audit: Judgement | None = None
    cross_validated: int | None = None
    """The number of target labels on which an update's figures were cross-validated."""
    update: Update | None = None
    baseline_is_earlier: bool | None = None
    """After a move to a new target, the model that the run had delivered is the one to beat."""

    @property
    def runnable(self) -> Role:
        """The delivered model, or acclimate's if the user's is known by its predictions alone.

        This is the one that predicts new data, and that the estimates and measurements are of.
        """
        return "adapted" if self.own_model else self.delivered

    @property
    def delivered_name(self) -> str:
        return self.models[self.runnable]

    @property
    def holds_users_model(self) -> bool:
        """Whether the baseline is a model of the user's that the run can itself apply."""
        return bool(self.own_estimator or self.own_network)

    @property
    def baseline_title(self) -> str:
        """What the baseline is called, before the word "model"."""
        if self.own_model or self.holds_users_model:
            return "your"
        return "the earlier" if self.baseline_is_earlier else "the source-only"

    @property
    def held_out_title(self) -> str:
        """The same for the model that was scored on held-out source items."""
        return "your" if self.holds_users_model else "the source-only"

    @property
    def measured(self) -> Audit | None:
        """The audit, if it has enough labels to rely on."""
        return None if self.audit is None or self.audit.too_few else self.audit
