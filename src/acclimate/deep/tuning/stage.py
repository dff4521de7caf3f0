"""Both stages of STOC again, now on the encoder's last blocks. The result must earn its place."""

from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field

from acclimate.data.dataset import Profile
from acclimate.data.domains import Domains
from acclimate.data.pool import Pool
from acclimate.deep.hardware import has_bfloat16
from acclimate.deep.methods.fixmatch import FixMatchConfig
from acclimate.deep.methods.simclr import SimCLRConfig
from acclimate.deep.network import Network
from acclimate.deep.network_encoder import NetworkEncoder, as_model, as_network
from acclimate.deep.tuning.activations import Activations, cached
from acclimate.deep.tuning.last_blocks import LastBlocks, blocks_of
from acclimate.errors import CollapseError
from acclimate.learners.linear import labelled_features
from acclimate.models.model import Model
from acclimate.runtime.acceleration import EAGER
from acclimate.runtime.progress import say
from acclimate.runtime.torch_seeding import seeded
from acclimate.selection.delivery import best_candidate, failure
from acclimate.selection.outputs import Comparison, HeldOut, ModelOutputs
from acclimate.selection.verdict import judge
from acclimate.stages.base import Stage
from acclimate.stages.logistic import fit_logistic
from acclimate.stages.state import Context, State, source_sample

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
