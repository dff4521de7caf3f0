"""Which runtime a frozen encoder gets: once for a new run, and then for each use of its model."""

from collections.abc import Callable, Iterable

import numpy as np

from acclimate.data.pool import Pool
from acclimate.deep.frozen import FrozenNetwork
from acclimate.deep.inference.conversion import CHECKED_ITEMS, Conversion
from acclimate.deep.network import Network
from acclimate.models.encoder import Use
from acclimate.runtime import acceleration, distributed
from acclimate.runtime.acceleration import EAGER, Runtime
from acclimate.runtime.progress import say
from acclimate.runtime.speed import Speed

FEWEST_ITEMS = 8
"""Checking a conversion alone takes about this many."""
LOADING_SECONDS = 1


def _eager_seconds(model: Network, count: int) -> float:
    if count < FEWEST_ITEMS or model.item_cost is None:
        return 0
    return Speed.typical(model.device).inference_seconds(model.item_cost().flops, count)


def _paying(runtimes: list[Runtime], model: Network, count: int) -> list[Runtime]:
    if not runtimes or acceleration.wanted_library() == "openvino":
        return runtimes
    seconds = _eager_seconds(model, count)
    return [runtime for runtime in runtimes if acceleration.seconds_saved(runtime, seconds) > 0]


def _first_working(
    runtimes: Iterable[Runtime], network: FrozenNetwork, sample: Callable[[], np.ndarray]
) -> Runtime | None:
    working = (one for one in runtimes if Conversion(network, one.precision).works(sample))
    return next(working, None)


def for_new_run(model: Network, pool: Pool, count: int) -> Runtime:
    """For `count` items like those of `pool`. It does not depend on what the caches hold."""
    if not model.encoder_is_pretrained:
        return EAGER
    if (acceleration.wanted_library(), acceleration.wanted_precision()) == ("torch", "bfloat16"):
        return Runtime(precision="bfloat16")

    def sample() -> np.ndarray:
        return pool.take(np.argsort(pool.keys)[:CHECKED_ITEMS])

    def choose() -> Runtime:
        runtimes = _paying(acceleration.conversions(model.device), model, count)
        return _first_working(runtimes, FrozenNetwork(model), sample) or EAGER

    return distributed.on_writer(choose)


def _is_too_brief(own: Conversion, count: int, use: Use) -> bool:
    """For the run's own conversion to be worth loading, or making again."""
    if use is Use.IN_RUN or own.is_loaded or acceleration.wanted_library() == "openvino":
        return False
    if own.precision == "bfloat16" and (use is Use.FEATURES or own.verdict()):
        return False  # An item's result should not depend on how many others come with it.
    least = LOADING_SECONDS if own.verdict() else acceleration.CONVERSION_SECONDS
    return _eager_seconds(own.network.model, count) < least


def for_use(
    network: FrozenNetwork, count: int, use: Use, sample: Callable[[], np.ndarray]
) -> Runtime:
    """The run's own runtime where possible, and its precision unless the features are dropped."""
    model, own = network.model, network.model.runtime
    allowed, fallback = acceleration.conversions(model.device), EAGER
    if use is not Use.PREDICTIONS or own.library == "torch":
        fallback = Runtime(precision=own.precision)
    if use is not Use.PREDICTIONS:
        allowed = [runtime for runtime in allowed if runtime.precision == own.precision]
    if own in allowed and not _is_too_brief(Conversion(network, own.precision), count, use):
        runtimes = [own, *_paying([one for one in allowed if one != own], model, count)]
    else:
        runtimes = _paying(allowed, model, count)
    chosen = _first_working(runtimes, network, sample) or fallback
    if chosen == Runtime(precision="bfloat16") != own:
        say("This run's features are in bfloat16, so new ones are too, which may be slow here.")
    return chosen
