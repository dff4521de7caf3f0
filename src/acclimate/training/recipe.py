"""Recipes: reading, overriding, validating and writing them, and running their stages."""

import copy
import json
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tomli_w
from pydantic import BeforeValidator, Field, SerializeAsAny

from acclimate.adapters.refinement import SecondOpinion
from acclimate.data.domains import Domains
from acclimate.data.items import Pool
from acclimate.data.labels import class_name
from acclimate.errors import AcclimateError
from acclimate.files import FORMAT_VERSION, check_version
from acclimate.modalities.base import Choices
from acclimate.models.formats import Views
from acclimate.models.learners.base import CrossFit
from acclimate.models.model import Model
from acclimate.models.tasks.choice import known_metric
from acclimate.selection.groups import GroupValidation
from acclimate.settings import suggestion, validate
from acclimate.store.run import Record
from acclimate.training import outside
from acclimate.training.solved_stages import PseudoLabelConfig
from acclimate.training.stage import Contrastive, Stage, State, Training, implementation, stage_type

if TYPE_CHECKING:
    from acclimate.models.networks.network import Network

_NAMED = resources.files("acclimate.training") / "recipes"

Draft = dict[str, Any]
"""A recipe or a stage as TOML gives it, before it is validated."""
Teacher = Callable[[Choices, Pool], SecondOpinion | None]
"""Returns the chosen pretrained encoder's features and predictions for some target items."""
Watch = Callable[["Network"], Record]
"""Measures a network now and then as it trains. The result is logged, and never acted on."""


class Recipe(Choices):
    """Keys left unset are chosen from the data and hardware. A resolved recipe has none."""

    format_version: int = FORMAT_VERSION
    name: str = "custom"
    seed: int = Field(0, ge=0)
    validation: float | None = Field(None, ge=0, le=0.5)
    target_shares: dict[str, float] | None = None
    metric: Annotated[str, BeforeValidator(known_metric)] | None = None
    positive: Annotated[str, BeforeValidator(class_name)] | None = None
    level: float | None = Field(None, gt=0, lt=1)
    unknown: bool | None = None
    fallback: bool = False
    needs_network: bool | None = None
    """Whether the stages start from a trained classifier. Without --network, erm trains one."""
    compile: bool = False
    bfloat16: bool | None = None
    """Whether to train in it, on a device that has it. Planning turns it on where it pays."""
    revision: str | None = None
    """The commit, tag or branch of the backbone's weights on the hub."""
    stages: tuple[SerializeAsAny[Stage], ...]
    baseline: tuple[SerializeAsAny[Stage], ...] = ()
    """The stages of the source-only model."""

    @property
    def reads_target(self) -> bool:
        return any(stage.reads_target for stage in self.stages)

    @property
    def trains(self) -> bool:
        return any(isinstance(stage, Training) for stage in self.stages)

    def draft(self) -> Draft:
        keys = self.model_dump(mode="json", exclude_none=True)
        return {key: keys[key] for key in ("format_version", "name", "seed")} | keys

    def to_toml(self) -> str:
        return tomli_w.dumps(self.draft())


@dataclass(frozen=True)
class Runner:
    """Passes a model through stages, and tells each stage about its run."""

    recipe: Recipe
    store: Path | None = None
    """Where trained stages are saved, by a hash of their inputs, to be resumed or shared."""
    on_records: Callable[[list[Record]], None] = lambda _: None
    """Called with the whole log so far."""
    source_only: CrossFit | None = None
    """One already fitted on the starting model's features. Only the first stage is given it."""
    groups: GroupValidation | None = None
    """The validation on held-out groups. It uses the folds of `source_only`."""
    place: int = 0
    """The position of the stage that is running, on which its seed depends."""
    teacher: Teacher = lambda *_: None
    watch: "Watch" = lambda _: {}

    def run(
        self,
        model: Model,
        stages: tuple[Stage, ...],
        domains: Domains,
        untaught: Model | None = None,
    ) -> State:
        state = State(model, domains, untaught=untaught)
        runner = self if self.source_only else replace(self, groups=None)
        for place, stage in enumerate(stages):
            if stage.fits_classes and state.untaught is None:
                state = replace(state, untaught=state.model)
            if not (stage.fits_classes and any(map(_discards_teacher, stages[place:]))):
                state = stage.run(state, runner)
            runner = replace(self, source_only=None, groups=None, place=place + 1)
        return state


def _discards_teacher(stage: Stage) -> bool:
    """Return whether a stage labels nothing and replaces the teacher, which need not be trained."""
    return isinstance(stage, PseudoLabelConfig) and stage.percent == 0 and stage.student == "fresh"


# From a name or a file, and overrides, to a recipe


def recipe_names() -> list[str]:
    return sorted(["auto", *(file.name.removesuffix(".toml") for file in _NAMED.iterdir())])


def recipe_text(name: str) -> str:
    if name == "auto":
        raise AcclimateError("auto picks another recipe. Run acclimate check to see which one.")
    if name not in recipe_names():
        raise AcclimateError(f"Unknown recipe {name!r}. {suggestion(name, recipe_names())}")
    return (_NAMED / f"{name}.toml").read_text("utf-8")


def read_draft(recipe: str | Draft) -> Draft:
    """Read a named recipe, or the user's TOML file."""
    if not isinstance(recipe, str):
        return recipe
    path = Path(recipe)
    if recipe in recipe_names() or not (path.suffix or path.is_file()):
        return {"name": recipe} | tomllib.loads(recipe_text(recipe))
    if not path.is_file():
        raise AcclimateError(f"The recipe {path} does not exist.")
    try:
        draft = tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeError as error:
        raise AcclimateError(f"The recipe {path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise AcclimateError(f"The recipe {path} is not valid TOML: {error}.") from error
    check_version(draft.get("format_version", FORMAT_VERSION), path)
    return draft


def from_user(recipe: Any, overrides: Mapping[str, Any]) -> tuple[str | Draft, dict[str, Any]]:
    """Return what the user passed in as a name or a draft, and admit the methods that it names.

    A recipe is a name, a TOML file, a dict, or an outside method as its only stage.
    """
    keys = {k: outside.admit(v) if k.endswith("method") else v for k, v in overrides.items()}
    folders = []
    if isinstance(recipe, type) or (outside.is_outside(recipe) and not recipe.endswith(".toml")):
        stage = {"name": "train", "method": outside.admit(recipe)}
        return {"name": implementation(stage["method"]).__name__, "stages": [stage]}, keys
    if isinstance(recipe, str | os.PathLike):
        if (name := os.fspath(recipe)) in recipe_names():
            return name, keys
        recipe, folders = read_draft(name), [Path(name).parent]
    if not isinstance(recipe, Mapping):
        raise AcclimateError(f"A recipe is a name, a file, a dict or a Method, not {recipe!r}.")
    draft = dict(recipe)
    for key in {"stages", "baseline"} & set(draft):
        draft[key] = [
            stage | {"method": outside.admit(stage.get("method"), *folders)}
            for stage in _stage_drafts(draft, key)
        ]
    # As it will be stored: NumPy's numbers become plain ones, and paths text.
    return json.loads(json.dumps(draft, default=lambda x: getattr(x, "tolist", x.__str__)())), keys


def without_network(recipe: str | Draft) -> Draft:
    """Return a recipe's draft, with an `erm` stage in front if it starts from a trained classifier.

    A recipe says so with `needs_network`, and a method by keeping the head or having a teacher.
    `refine` works only on the user's network, so its recipe is left for the planner to refuse.
    """
    draft = read_draft(recipe)
    stages = _stage_drafts(draft, "stages")
    kind = stage_type(stages[0].get("method")) if stages else Stage
    needs_model = issubclass(kind, Training) and (kind.keeps_head or kind.has_teacher)
    if not (needs_model or draft.get("needs_network")) or "refine" in methods_in(draft, {}):
        return draft
    return draft | {"needs_network": None, "stages": [{"name": "source", "method": "erm"}, *stages]}


def methods_in(recipe: str | Draft, overrides: Mapping[str, Any]) -> list[Any]:
    """Return the methods that a draft or its overrides name."""
    draft = {} if isinstance(recipe, str) else recipe
    stages = _stage_drafts(draft, "stages") + _stage_drafts(draft, "baseline")
    overridden = [value for key, value in overrides.items() if key.endswith("method")]
    return [stage.get("method") for stage in stages] + overridden


def parse_assignment(assignment: str) -> tuple[str, Any]:
    """Split KEY=VALUE. The value is TOML, or else a bare word."""
    key, equals, text = assignment.partition("=")
    if not equals:
        raise AcclimateError(f"--set takes KEY=VALUE, not {assignment!r}.")
    try:
        return key.strip(), tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), text.strip()


def _keys_of(stage: Draft) -> set[str]:
    """Return the keys that a stage's method accepts."""
    return set(stage_type(stage.get("method")).model_fields)


def build_stage(draft: Draft) -> Stage:
    keys = {"name": str(draft.get("method")).rpartition(":")[2]} | draft
    return validate(stage_type(draft.get("method")), keys, f"{keys['name']}.")


def _stage_drafts(draft: Draft, key: str) -> list[Draft]:
    stages = draft.get(key, [])
    if not isinstance(stages, list | tuple) or not all(isinstance(one, dict) for one in stages):
        raise AcclimateError(f"Write each stage of a recipe as its own [[{key}]] table.")
    return list(stages)


class UnknownKeyError(AcclimateError):
    """An override that addresses nothing in this recipe, though it may in another."""

    key = ""


def _override(draft: Draft, key: str, value: Any) -> None:
    """Set a key of the recipe, of its views, or of every stage that the key addresses."""
    stages, baseline = _stage_drafts(draft, "stages"), _stage_drafts(draft, "baseline")
    scope, _, field = key.removeprefix("stages.").rpartition(".")
    if not scope and field in Recipe.model_fields:
        draft[field] = value
        return
    if scope in ("views", "target_shares") or (not scope and field in Views.model_fields):
        draft.setdefault(scope or "views", {})[field] = value
        return
    if scope == "baseline":
        chosen = baseline
    elif scope:
        chosen = [
            stage
            for place, stage in enumerate(stages)
            if scope in (stage.get("name"), stage.get("method"), str(place))
        ]
    else:
        chosen = [stage for stage in stages + baseline if field in _keys_of(stage)]
    if not chosen:
        names = [str(stage.get("name", stage.get("method"))) for stage in stages]
        keys = {*Recipe.model_fields, *Views.model_fields}.union(*map(_keys_of, stages))
        hint = f"Its stages are: {', '.join(names)}." if scope else suggestion(field, keys)
        error = UnknownKeyError(f"Unknown key {key!r} for recipe {draft.get('name')!r}. {hint}")
        error.key = key
        raise error
    for stage in chosen:
        if field == "method":  # The old method's own keys go with it.
            for old in set(stage) - _keys_of({"method": value}):
                del stage[old]
        stage[field] = value


def build_recipe(draft: Draft, overrides: Mapping[str, Any] = {}) -> Recipe:
    """Apply the overrides to a copy of the draft, and validate it."""
    draft = copy.deepcopy(draft)
    # A stage's keys depend on its method, and a key for one stage beats a key for all.
    for key in sorted(overrides, key=lambda key: (not key.endswith("method"), "." in key)):
        _override(draft, key, overrides[key])
    for key in ("stages", "baseline"):
        draft[key] = list(map(build_stage, _stage_drafts(draft, key)))
    if draft["stages"] and isinstance(draft["stages"][-1], Contrastive):
        draft["stages"].append(build_stage({"name": "probe", "method": "logistic"}))
    views = draft.get("views", {})
    draft["views"] = validate(Views, views, "views.") if isinstance(views, dict) else views
    recipe = validate(Recipe, draft)
    for stages in (recipe.stages, recipe.baseline or recipe.stages):
        if not stages or not stages[-1].fits_classes:
            raise AcclimateError(
                "A recipe must end with a stage that learns the classes, such as [[stages]] "
                'with method = "erm".'
            )
    if any(stage.reads_target for stage in recipe.baseline):
        raise AcclimateError("The [[baseline]] stages of a recipe may use only the source data.")
    return recipe
