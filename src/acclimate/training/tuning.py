"""Both stages of STOC again, on a frozen encoder's last blocks. The result joins the average.

A few views of each item pass once through the earlier blocks. Their activations are cached as the
rows of a small model, which is the last blocks alone, and the one loop trains that.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from acclimate.adapters.average import TUNED_WEIGHT, joined
from acclimate.compute import derive
from acclimate.console import say, track
from acclimate.data.dataset import Profile
from acclimate.data.domains import Domains
from acclimate.data.items import Pool, blocks
from acclimate.errors import CollapseError
from acclimate.modalities.images.joined import JoinedEncoder
from acclimate.models.formats import InputFormat, View, Views
from acclimate.models.heads import Linear
from acclimate.models.learners.linear import labelled_features
from acclimate.models.model import Model
from acclimate.models.networks.embedder import NetworkEncoder, as_model, as_network
from acclimate.models.networks.hardware import EAGER, mixed_precision, seeded
from acclimate.models.networks.network import Network
from acclimate.models.networks.trunk import input_of
from acclimate.models.view_embedding import viewed
from acclimate.selection.delivery import best_candidate, failure
from acclimate.training.methods.fixmatch import FixMatch
from acclimate.training.methods.simclr import SimCLR
from acclimate.training.recipe import Runner
from acclimate.training.solved_stages import fit_logistic
from acclimate.training.stage import Stage, State, Training

BATCH, UNLABELLED_RATIO = 16, 2
MOST_BYTES = 1e9
"""The memory that the cached activations may take."""
SHARE_OF_A_BLOCK = 1 / 10
"""One block's share of the cost of a pass through a typical encoder, for planning."""


class TuneConfig(Stage):
    """Tunes the last blocks after `propagate`, with the families of views that it chose."""

    reads_target: ClassVar[bool] = True

    blocks: int = Field(2, ge=1)
    copies: int = Field(3, ge=2)
    """How many versions of each item are cached: the item itself, and its views."""
    items: int = Field(1500, ge=10)
    """The most items that are used from each domain."""
    contrastive_steps: int = Field(100, ge=1)
    self_training_steps: int = Field(200, ge=1)
    learning_rate: float = Field(5e-5, gt=0)

    def describe(self) -> str:
        return f"tuning the last {self.blocks} blocks"

    def extra_passes(self, profile: Profile) -> float:
        counts = profile.source_count, profile.target_count
        caching = self.copies * sum(min(self.items, count) for count in counts)
        steps = sum(stage.length * stage.batch * stage.passes(3) for stage in self._stages())
        return caching + SHARE_OF_A_BLOCK * self.blocks * steps + sum(counts)

    def run(self, state: State, runner: Runner) -> State:
        found = state.contrastive
        families = [one.name for one in found.families if one.kept] if found else []
        if not families or failure(best := best_candidate(state.candidates)):
            return state
        tail = LastBlocks(as_network(state.model), self.blocks)
        if not tail.is_faithful(state.domains.target.take(slice(2))):
            say("The last blocks of this encoder cannot be trained alone, so tuning is skipped.")
            return state
        sample, start = self._on_activations(state, tail, families, runner.recipe.seed)
        frozen = state.model.on_pool(sample.target)
        try:
            tuned = self._tuned(start, frozen.argmax(1), runner)
        except CollapseError:
            say(
                "Training collapsed while tuning the last blocks, so the encoder is left unchanged."
            )
            return state
        longer = replace(best, description=f"{best.description}, then {self.describe()}")
        candidates = [longer if one is best else one for one in state.candidates]
        trained = as_network(tuned.model).encoder
        assert isinstance(trained, LastBlocks)
        encoder, head = NetworkEncoder(trained.with_other_parts), tuned.model.head
        assert isinstance(head, Linear)
        others = encoder.width - head.weight.shape[1]
        head = Linear(np.pad(head.weight, ((0, 0), (others, 0))), head.bias)
        model = Model(encoder, head, tuned.model.task)
        data = State(model, sample).features(runner.recipe.seed).unweighted()
        model = replace(model, head=joined(head, TUNED_WEIGHT, data, frozen))
        return replace(state, model=model, candidates=candidates, records=tuned.records)

    def _stages(self) -> list[Training]:
        shared: dict[str, Any] = {"learning_rate": self.learning_rate, "weight_decay": 0.05}
        first = shared | {"name": "tune-contrastive", "steps": self.contrastive_steps}
        second = shared | {"name": "tune-self-training", "steps": self.self_training_steps}
        second |= {"pool": "target", "unlabelled_ratio": UNLABELLED_RATIO, "balance": 1}
        return [
            SimCLR.Config(method="simclr", batch_size=2 * BATCH, **first),
            FixMatch.Config(method="fixmatch", batch_size=BATCH, **second),
        ]

    def _on_activations(
        self, state: State, tail: "LastBlocks", families: list[str], seed: int
    ) -> tuple[Domains, State]:
        """Return a sample of the domains, and a model of the blocks alone on its activations."""
        whole, domains = tail.whole, state.domains
        one_item = tail.activations(whole.blank_inputs(1))[0]
        layout = Activations(sizes=(self.copies, *one_item.shape))
        most = min(self.items, int(MOST_BYTES / 4 / np.prod(layout.shape)))  # Two domains, float16.
        sample = domains.with_target(np.arange(min(most, len(domains.target))))
        sample = replace(sample, source=domains.source.sampled(most, seed))
        source = replace(sample.source, pool=tail.cached(sample.source.pool, layout, families))
        cached = replace(sample, source=source, target=tail.cached(sample.target, layout, families))
        with seeded():
            network = Network(layout, whole.architecture, tail, whole.classes)
        return sample, State(as_model(network, state.model.task), cached, state.records)

    def _tuned(self, state: State, labels: np.ndarray, runner: Runner) -> State:
        """Run both stages. The head starts from `labels`, the frozen model's for the target."""
        contrastive, self_training = self._stages()
        state = contrastive.run(state, runner)
        model, source = state.model, state.domains.source.unweighted()
        features = model.encoder.embed(Pool.join([source.pool, state.domains.target]))
        known = labelled_features(features, np.append(source.labels, labels), len(model.classes))
        return self_training.run(state.with_head(fit_logistic(known)), runner)


class Activations(InputFormat):
    """A row holds an item's activations, and then those of its views. They are not scaled."""

    row_type: ClassVar[type[np.generic]] = np.float16

    kind: str = "activations"
    sizes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sizes

    @property
    def scaling_shape(self) -> tuple[int, ...]:
        return ()

    def normalise(self, inputs: Tensor, *_: Any) -> Tensor:  # type: ignore[override]
        return inputs

    def batch_size(self, device: torch.device) -> int:
        return 32 if device.type == "cpu" else 256

    def to_inputs(self, rows: np.ndarray, device: torch.device) -> Tensor:
        """Return float32, because autocast to bfloat16 refuses to join float16 tensors."""
        return super().to_inputs(rows, device).float()

    def make_view(self, inputs: Tensor, view: View, views: Views) -> Tensor:
        return self.make_views(inputs, [view], views)[0]

    def make_views(self, inputs: Tensor, names: Sequence[View], views: Views) -> list[Tensor]:
        """Pick cached views: the item itself as weak, any other as strong, or distinct ones."""
        count, kept = inputs.shape[:2]
        drawn, made = torch.rand(count, kept).argsort(1), []
        for place, name in enumerate(names):
            chosen = torch.zeros(count, dtype=torch.long)
            if name == "contrastive":
                chosen = drawn[:, place % kept]
            elif name == "strong":
                chosen = torch.randint(1, kept, (count,))
            made.append(inputs[torch.arange(count), chosen][:, None])
        return made


class LastBlocks(nn.Module):
    """Maps activations (N, 1, ...) to features (N, D), on a copy of any network.

    The blocks are the last of the encoder's largest run of modules of one type: a transformer's
    layers, or a ResNet's last stage. Only they are its parameters. The layers after them are run
    by the whole network, on one blank item whose activations are exchanged for the batch's.
    """

    def __init__(self, network: Network, count: int) -> None:
        super().__init__()
        self.whole: Network
        """It holds the blocks themselves, so it changes as they are trained."""
        self.with_other_parts: Network
        """The same, unless the network joins several encoders. Then `whole` has only the last."""
        whole = full = copy.deepcopy(network).eval().requires_grad_(False)
        full.encoder_is_pretrained, full.runtime = False, EAGER
        if isinstance(full.encoder, JoinedEncoder):
            whole = Network(full.layout, full.architecture, full.encoder[-1], full.classes).eval()
        vars(self).update(whole=whole, with_other_parts=full)  # They must not become submodules.
        runs = [
            part
            for part in self.whole.encoder.modules()
            if isinstance(part, nn.ModuleList | nn.Sequential) and len(set(map(type, part))) == 1
        ]
        largest = max(runs, key=_size, default=nn.ModuleList())
        self.blocks = nn.ModuleList(list(largest.children())[-count:])

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, so that batch statistics stay as pretraining left them."""
        return super().train(False)

    def activations(self, inputs: Tensor) -> Tensor:
        """Return what the first of the blocks is given."""
        with torch.no_grad():
            return input_of(self.blocks[0], lambda: self.whole.embed(inputs))

    def forward(self, activations: Tensor) -> Tensor:
        def exchange(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            return activations[:, 0], *arguments[1:]

        with self.blocks[0].register_forward_pre_hook(exchange):
            return self.whole.embed(self.whole.blank_inputs(1))

    @torch.no_grad()
    def is_faithful(self, rows: np.ndarray) -> bool:
        """Return whether it gives the network's features for some rows.

        It does not if there are no blocks, several tensors pass between them, or a path skips them.
        """
        inputs = self.whole.to_inputs(rows)
        try:
            found, expected = self(self.activations(inputs)[:, None]), self.whole.embed(inputs)
            return bool((found - expected).norm() <= 0.01 * expected.norm())
        except (IndexError, RuntimeError, TypeError, ValueError):
            return False

    def cached(self, pool: Pool, layout: Activations, families: Sequence[str]) -> Pool:
        """Return the activations of each item, and of its views under `families`."""
        whole, rows = self.whole, np.empty((len(pool), *layout.shape), layout.row_type)
        largest, copies = float(np.finfo(rows.dtype).max), layout.shape[0]
        with track("Caching activations", copies * len(pool)) as done:
            for turn in range(copies):
                shown = _twice_viewed(pool, whole.layout, families, turn) if turn else pool
                for index in blocks(len(pool), whole.layout.batch_size(whole.device)):
                    inputs = whole.to_inputs(shown.take(index))
                    with mixed_precision(whole.device, wanted=True):
                        found = self.activations(inputs)
                    rows[index, turn] = found.float().clamp(-largest, largest).half().cpu().numpy()
                    done(turn * len(pool) + int(index[-1]) + 1)
        return Pool.of(rows, _keys(pool, *families))


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _keys(pool: Pool, *changes: object) -> np.ndarray:
    """Return keys for a pool's items after some changes."""
    return np.array([derive(*changes, int(key)) for key in pool.keys], pool.keys.dtype)


def _twice_viewed(pool: Pool, layout: InputFormat, families: Sequence[str], turn: int) -> Pool:
    """Return each item under two families, which differ from item to item and turn to turn."""
    for step in range(2):
        pool = replace(pool, keys=_keys(pool, turn, step))
        each = Pool.join([viewed(pool, layout, family) for family in families])
        drawn = (pool.keys % len(families)).astype(np.int64)
        pool = each.select(drawn * len(pool) + np.arange(len(pool)))
    return pool
