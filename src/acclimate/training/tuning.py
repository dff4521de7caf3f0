"""A few views of each item, as they reach the last blocks: rows that the one loop can train on."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from acclimate.compute import EAGER, derive
from acclimate.console import say, track
from acclimate.data.dataset import Profile
from acclimate.data.domains import Domains
from acclimate.data.items import Pool, blocks
from acclimate.errors import CollapseError
from acclimate.models.formats import Architecture, InputFormat, View, Views
from acclimate.models.learners.linear import labelled_features
from acclimate.models.model import Model
from acclimate.models.networks import hardware
from acclimate.models.networks.embedder import NetworkEncoder, as_model, as_network
from acclimate.models.networks.hardware import has_bfloat16, seeded
from acclimate.models.networks.network import Network
from acclimate.models.view_embedding import viewed
from acclimate.selection.delivery import best_candidate, failure
from acclimate.selection.verdict import Comparison, HeldOut, ModelOutputs, judge
from acclimate.training.methods.fixmatch import FixMatchConfig
from acclimate.training.methods.simclr import SimCLRConfig
from acclimate.training.solved_stages import fit_logistic
from acclimate.training.stage import Context, Stage, State, source_sample

# Any encoder cut in two before its last blocks, without knowing how it is put together.


class _Reached(Exception):
    """Ends a pass early."""


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def blocks_of(encoder: nn.Module) -> list[nn.Module]:
    """Its largest run of like modules: a transformer's layers, or a ResNet's last stage."""
    runs = [
        module
        for module in encoder.modules()
        if isinstance(module, nn.ModuleList | nn.Sequential)
        and len(set(map(type, module.children()))) == 1
    ]
    return list(max(runs, key=_size).children()) if runs else []


class LastBlocks(nn.Module):
    """Activations (N, 1, ...) -> features (N, D), on a copy of a network.

    Only the blocks are its parameters. What follows them is run by the whole network, on one blank
    item whose activations are exchanged for the batch's.
    """

    def __init__(self, network: Network, count: int) -> None:
        super().__init__()
        whole = copy.deepcopy(network).eval().requires_grad_(False)
        whole.encoder_is_pretrained = False
        self.blocks = nn.ModuleList(blocks_of(whole.encoder)[-count:])
        self._unregistered = (whole,)

    @property
    def whole(self) -> Network:
        """It holds the blocks themselves, so it changes as they are trained."""
        return self._unregistered[0]

    def train(self, mode: bool = True) -> Self:
        """Batch statistics stay as pretraining left them."""
        return super().train(False)

    def activations(self, inputs: Tensor) -> Tensor:
        """What the first of the blocks is given."""
        found = []

        def keep(_: nn.Module, arguments: tuple[Any, ...]) -> None:
            found.append(arguments[0])
            raise _Reached

        with self.blocks[0].register_forward_pre_hook(keep), torch.no_grad(), suppress(_Reached):
            self.whole.embed(inputs)
        return found[0]

    def forward(self, activations: Tensor) -> Tensor:
        def exchange(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            return activations[:, 0], *arguments[1:]

        with self.blocks[0].register_forward_pre_hook(exchange):
            return self.whole.embed(self.whole.blank_inputs(1))

    def is_faithful(self, inputs: Tensor) -> bool:
        """False where more than one tensor passes between the blocks, or a path skips them."""
        try:
            with torch.no_grad():
                own, expected = self(self.activations(inputs)[:, None]), self.whole.embed(inputs)
            return bool((own - expected).norm() <= 0.01 * expected.norm())
        except (IndexError, RuntimeError, TypeError, ValueError):
            return False


# A few views of each item, as they reach the last blocks: rows that the one loop can train on.

LARGEST = float(np.finfo(np.float16).max)


class Activations(InputFormat):
    """A row holds the item as it is, and then its views."""

    row_type: ClassVar[type[np.generic]] = np.float16

    kind: str = "activations"
    sizes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sizes

    def to_inputs(self, rows: np.ndarray, device: torch.device) -> Tensor:
        """Return float32, because autocast to bfloat16 refuses to join float16 tensors."""
        return super().to_inputs(rows, device).float()

    def make_view(self, inputs: Tensor, view: View, views: Views) -> Tensor:
        return self.make_views(inputs, [view], views)[0]

    def make_views(self, inputs: Tensor, names: Sequence[View], views: Views) -> list[Tensor]:
        """Weak is the item itself, and strong any other. Contrastive views all differ."""
        count, kept = inputs.shape[:2]
        drawn, made = torch.rand(count, kept).argsort(1), []
        for place, name in enumerate(names):
            chosen = torch.zeros(count, dtype=torch.long)
            if name == "contrastive":
                chosen = drawn[:, place % kept]
            elif name not in ("plain", "weak"):
                chosen = torch.randint(1, kept, (count,))
            made.append(inputs[torch.arange(count), chosen][:, None])
        return made

    @property
    def scaling_shape(self) -> tuple[int, ...]:
        return ()

    def normalise(
        self, inputs: Tensor, mean: Tensor, deviation: Tensor, architecture: Architecture
    ) -> Tensor:
        return inputs

    def batch_size(self, device: torch.device) -> int:
        return 32 if device.type == "cpu" else 256


def _twice_viewed(pool: Pool, layout: InputFormat, families: Sequence[str], turn: int) -> Pool:
    """Each item under two families, which differ from item to item and from turn to turn."""
    for step in range(2):
        keys = np.array([derive(turn, step, int(key)) for key in pool.keys], pool.keys.dtype)
        pool = Pool(pool.stores, pool.store_of, pool.row_of, keys)
        each = Pool.join([viewed(pool, layout, family) for family in families])
        drawn = (keys % len(families)).astype(np.int64)
        pool = each.select(drawn * len(pool) + np.arange(len(pool)))
    return pool


def cached(
    tail: LastBlocks, layout: Activations, pool: Pool, families: Sequence[str], bfloat16: bool
) -> Pool:
    whole, rows = tail.whole, np.empty((len(pool), *layout.shape), layout.row_type)
    size, kept = whole.layout.batch_size(whole.device), layout.shape[0]
    with track("Caching activations", kept * len(pool)) as done:
        for turn in range(kept):
            shown = _twice_viewed(pool, whole.layout, families, turn) if turn else pool
            for index in blocks(len(pool), size):
                inputs = whole.to_inputs(shown.take(index))
                with hardware.mixed_precision(whole.device, bfloat16):
                    found = tail.activations(inputs)
                rows[index, turn] = found.float().clamp(-LARGEST, LARGEST).half().cpu().numpy()
                done(turn * len(pool) + int(index[-1]) + 1)
    return Pool.of(rows, np.array([derive(*families, int(k)) for k in pool.keys], pool.keys.dtype))


# Both stages of STOC again, now on the encoder's last blocks. The result must earn its place.

BATCH, UNLABELLED_RATIO = 16, 2
MOST_BYTES = 1e9
"""Of cached activations."""
SHARE_OF_A_BLOCK = 1 / 10
"""Of a pass through a typical encoder, for planning."""


class TuneConfig(Stage):
    """It follows `propagate`, whose kept views it learns from and whose model it must beat."""

    blocks: int = Field(2, ge=1)
    copies: int = Field(3, ge=2)
    """Of each item: itself, and its views."""
    items: int = Field(1500, ge=10)
    """Of each domain, at most."""
    contrastive_steps: int = Field(100, ge=1)
    self_training_steps: int = Field(200, ge=1)
    learning_rate: float = Field(5e-5, gt=0)

    @property
    def reads_target(self) -> bool:
        return True

    def describe(self) -> str:
        return f"tuning the last {self.blocks} blocks"

    def source_only(self, pretrained: bool) -> dict[str, Any]:
        return {"method": "reference"}

    def _stages(self) -> tuple[SimCLRConfig, FixMatchConfig]:
        shared: dict[str, Any] = {"learning_rate": self.learning_rate, "weight_decay": 0.05}
        return (
            SimCLRConfig(
                method="simclr",
                name="tune-contrastive",
                steps=self.contrastive_steps,
                batch_size=2 * BATCH,
                **shared,
            ),
            FixMatchConfig(
                method="fixmatch",
                name="tune-self-training",
                steps=self.self_training_steps,
                batch_size=BATCH,
                unlabelled_ratio=UNLABELLED_RATIO,
                pool="target",
                balance=1,
                **shared,
            ),
        )

    def extra_passes(self, profile: Profile) -> float:
        counts = profile.source_count, profile.target_count
        caching = self.copies * sum(min(self.items, count) for count in counts)
        steps = sum(stage.length * stage.batch * stage.passes(3) for stage in self._stages())
        return caching + SHARE_OF_A_BLOCK * self.blocks * steps + sum(counts)

    def _on_activations(
        self, state: State, tail: LastBlocks, families: list[str], seed: int
    ) -> tuple[Domains, State]:
        """A sample of the domains, and a model of the blocks alone on that sample's activations."""
        whole, domains = tail.whole, state.domains
        layout = Activations(
            sizes=(self.copies, *tail.activations(whole.blank_inputs(1)).shape[1:])
        )
        most = min(self.items, int(MOST_BYTES / 4 / np.prod(layout.shape)))
        sample = replace(
            domains.with_target(np.arange(min(most, len(domains.target)))),
            source=source_sample(domains.source, most, seed),
        )
        source, target = (
            cached(tail, layout, pool, families, has_bfloat16(whole.device))
            for pool in (sample.source.pool, sample.target)
        )
        with seeded():
            network = Network(layout, whole.architecture, tail, whole.classes)
        own = replace(sample, source=replace(sample.source, pool=source), target=target)
        return sample, State(as_model(network, state.model.task), own, state.records)

    def _tuned(self, state: State, labels: np.ndarray, context: Context) -> State:
        """`labels` are the frozen model's for the target. The head starts from them."""
        contrastive, self_training = self._stages()
        state = contrastive.run(state, context)
        model, source = state.model, state.domains.source.unweighted()
        features = model.encoder.embed(Pool.join([source.pool, state.domains.target]))
        known = labelled_features(features, np.append(source.labels, labels), len(model.classes))
        return self_training.run(state.with_head(fit_logistic(known)), context)

    def run(self, state: State, context: Context) -> State:
        found = state.contrastive
        families = [one.name for one in found.families if one.kept] if found else []
        if not families or failure(best := best_candidate(state.candidates)):
            return state
        network = as_network(state.model)
        tail = LastBlocks(network, self.blocks) if blocks_of(network.encoder) else None
        if not (tail and tail.is_faithful(network.to_inputs(state.domains.target.take(slice(2))))):
            say("This encoder cannot be cut before its last blocks, so it stays as it is.")
            return state
        sample, start = self._on_activations(state, tail, families, context.seed)
        frozen = _outputs(state.model, sample)
        try:
            tuned = self._tuned(start, frozen.probabilities.argmax(1), context)
        except CollapseError:
            say("Tuning collapsed, so the encoder stays as it is.")
            return state
        state, labels = replace(state, records=tuned.records), sample.source.labels
        # Only the verdict is wanted, and it does not go by held-out items.
        unused = HeldOut(state.model.on_features(frozen.source), labels)
        comparison = Comparison(frozen, _outputs(tuned.model, tuned.domains), labels, unused)
        if judge(comparison).word != "helped":
            say("The checks do not show that tuning helped, so the encoder stays as it is.")
            return state
        longer = replace(best, description=f"{best.description}, then {self.describe()}")
        candidates = [longer if one is best else one for one in state.candidates]
        return replace(state, model=_joined(tuned.model), candidates=candidates)


def _outputs(model: Model, domains: Domains) -> ModelOutputs:
    source, target = map(model.encoder.embed, (domains.source.pool, domains.target))
    return ModelOutputs(source, target, model.on_features(target))


def _joined(tuned: Model) -> Model:
    """With the whole encoder, of which its own is the last blocks."""
    tail = as_network(tuned).encoder
    assert isinstance(tail, LastBlocks)
    tail.whole.runtime = EAGER
    return replace(tuned, encoder=NetworkEncoder(tail.whole))
