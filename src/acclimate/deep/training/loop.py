"""The training loop: steps, logging, collapse checks, early stopping and checkpoints."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from acclimate.deep.tensor_files import load_tensors, save_tensors
from acclimate.deep.training import collectives
from acclimate.deep.training.collapse import check_for_collapse
from acclimate.deep.training.method import Metrics
from acclimate.deep.training.trainer import Trainer
from acclimate.runs.run import Record
from acclimate.runtime import distributed
from acclimate.runtime.progress import say, track
from acclimate.runtime.torch_seeding import seeded

RECORDS_PER_STAGE = 40
FEWEST_STEPS_PER_RECORD, MOST_STEPS_PER_RECORD = 5, 200
SECONDS_BETWEEN_CHECKPOINTS = 10
CHECKPOINT_TIME_SHARE = 0.02
CHECKPOINT_REMEDY = "Delete that file and repeat the command; only its stage is trained again."


@contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into a flag, so that a step is never saved half done."""
    requested = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, lambda *_: requested.set()) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if requested.is_set():
        raise KeyboardInterrupt


def _summarise(window: list[Metrics], step: int) -> Record:
    means = {
        name: collectives.mean(torch.stack([metrics[name] for metrics in window]).mean(0))
        for name in window[0]
    }
    if "label_shares" in means:
        means["largest_share"] = means.pop("label_shares").max()
    return {"step": step} | {name: float(value) for name, value in means.items()}


def _stalled(history: list[Record], patience: int) -> bool:
    losses = [record["loss"] for record in history]
    return 0 < patience < len(losses) and min(losses[-patience:]) >= min(losses[:-patience])


def train(
    trainer: Trainer,
    title: str,
    checkpoint: Path | None = None,
    on_checkpoint: Callable[[list[Record]], None] = lambda _: None,
) -> list[Record]:
    """Train to the stage's end, from `checkpoint` if that file exists, and return the log."""
    stage, domains = trainer.stage, trainer.domains
    step, history, window = 0, [], []
    if checkpoint and distributed.on_writer(checkpoint.exists):
        state, notes = load_tensors(checkpoint, CHECKPOINT_REMEDY)
        trainer.restore(state)
        step, history = notes["step"], notes["history"]
        window = [
            {name: torch.tensor(value, device=trainer.device) for name, value in metrics.items()}
            for metrics in notes["window"]
        ]
        say(f"Resuming {title} at step {step} of {stage.length}.")

    per_record = stage.length // RECORDS_PER_STAGE
    per_record = min(MOST_STEPS_PER_RECORD, max(FEWEST_STEPS_PER_RECORD, per_record))
    next_save = time.monotonic() + SECONDS_BETWEEN_CHECKPOINTS
    with (
        seeded(device=trainer.device),
        _deferred_interrupts() as interrupted,
        track(title, stage.length, step) as done,
    ):
        while step < stage.length and not (
            interrupted.is_set() or _stalled(history, stage.patience)
        ):
            window.append(trainer.learn(trainer.batch(step), step))
            step += 1
            done(step)
            if step % per_record == 0 or step == stage.length:
                history.append(_summarise(window, step))
                window = []
                check_for_collapse(history, stage.name, domains.expected_priors.max())
            now = time.monotonic()
            if checkpoint and distributed.is_writer() and (now > next_save or interrupted.is_set()):
                pending = [{name: value.tolist() for name, value in m.items()} for m in window]
                notes = {"step": step, "history": history, "window": pending}
                save_tensors(checkpoint, trainer.state(), notes)
                on_checkpoint(history)
                cost = time.monotonic() - now
                next_save = now + max(SECONDS_BETWEEN_CHECKPOINTS, cost / CHECKPOINT_TIME_SHARE)
    trainer.finish()
    return history
