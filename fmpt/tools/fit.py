"""`fmpt.fit`: the usual loop, with a progress bar, validation, checkpoints and resuming."""

import contextlib
import itertools
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from tqdm import tqdm

from fmpt.checkpoint.folder import latest
from fmpt.checkpoint.load import load, read_meta
from fmpt.checkpoint.save import save
from fmpt.errors import BatchError, CheckpointError, require_count
from fmpt.runtime.metrics import Metrics, on_host
from fmpt.sharding.comm.agree import Agreement
from fmpt.state import State, layout_of, require_state
from fmpt.step import Step
from fmpt.tools.feed import Alarm, epoch_of, in_step
from fmpt.tools.history import History

_TERMINATED = 128 + signal.SIGTERM


def fit(
    step: Step,
    state: State,
    batches: Iterable[Any],
    *,
    steps: int | None = None,
    epochs: int | None = None,
    shard: bool = False,
    args: tuple = (),
    validation: Iterable[Any] | None = None,
    validate_every: int | None = None,
    checkpoint: str | os.PathLike | None = None,
    checkpoint_every: int | None = None,
    keep: int = 2,
    log: Callable[[dict[str, float]], object] | None = None,
    progress: bool = True,
) -> tuple[State, History]:
    """Train on `batches` for `steps` calls or `epochs` passes, whichever ends first; by default one pass. Collective.

    Batches are this rank's own, or whole ones if `shard` is set. `validation` is evaluated, and a checkpoint is saved
    in the folder `checkpoint`, every so many calls and at the end. A run resumes from that folder at the right
    batch, and saves there before it exits on SIGTERM. Rank 0 calls `log(row)` for each call.
    """
    world = layout_of(require_state(state, "fmpt.fit")).mesh.world
    with Agreement(world, "fmpt.fit"):
        counts = {
            "steps": steps,
            "epochs": epochs,
            "validate_every": validate_every,
            "checkpoint_every": checkpoint_every,
        }
        for name, count in {**counts, "keep": keep}.items():
            require_count(name, 1 if count is None else count)
        if any(isinstance(given, Mapping | Tensor) for given in (batches, validation)):
            raise BatchError("fmpt.fit takes a loader or a list of batches, not one batch. Write [batch].")
        if isinstance(getattr(validation, "loader", validation), Iterator):
            raise BatchError("validation is an iterator, which can be read only once. Pass a list or a loader.")
        found = None if checkpoint is None else latest(checkpoint)
    prepare = step.shard if shard else lambda batch: batch
    run: Any = {"key": int(state.rng), "epoch": 0, "batch": 0, "rows": []}
    if checkpoint is not None and world.share(found is not None)[0]:
        state, run = load(checkpoint, state), read_meta(checkpoint)
        if not isinstance(run, dict) or set(run) != {"key", "epoch", "batch", "rows"}:
            raise CheckpointError(f"{found} was not saved by fmpt.fit. Use fmpt.load on it, and give fit a new folder.")
    calls = resumed = len(run["rows"])
    epochs = epochs or (None if steps else 1)
    recorder = _Recorder(run["rows"], log if world.rank == 0 else None)

    def positions() -> Iterator[Any]:
        for epoch in itertools.count(run["epoch"]) if epochs is None else range(run["epoch"], epochs):
            run.update(epoch=epoch, batch=run["batch"] * (epoch == run["epoch"]))
            for batch in in_step(world, epoch_of(batches, run["key"], epoch, run["batch"]), prepare, terminated):
                run["batch"] += 1
                yield batch
            if not run["batch"]:
                warnings.warn(
                    f"fit stops after {calls} calls: epoch {epoch} had no batch. A generator serves one pass.",
                    stacklevel=3,
                )
                return

    def pause(validate: bool, store: bool) -> None:
        held_out = validation if validate and validation is not None else ()
        scores = _validate(step, state, in_step(world, held_out, prepare), args)
        with Agreement(world, "fmpt.fit"):
            recorder.flush(scores)
        if store and checkpoint is not None:
            save(state, checkpoint, meta=run, keep=keep)

    def told_to_stop() -> bool:
        """Whether any rank has had a SIGTERM."""
        with Agreement(world, "fmpt.fit") as agreement:
            agreement.numbers = [terminated()]
        return bool(agreement.tally.most[0])

    def stop_if_told() -> None:
        if told_to_stop():
            raise Alarm

    def record(metrics: Metrics) -> None:
        with Agreement(world, "fmpt.fit", only_errors=True):
            recorder.add(metrics)
            bar.set_postfix_str(recorder.summary, refresh=False)
            bar.update(calls - bar.n)

    bar = tqdm(total=_total(batches, steps, epochs), initial=calls, unit="step", disable=not progress or world.rank > 0)
    with bar, _noting_sigterm(checkpoint is not None) as terminated:
        try:
            for batch in itertools.islice(positions(), steps and max(steps - calls, 0)):
                state, metrics = step(state, batch, *args)
                calls += 1
                record(metrics)
                if _due(calls, validate_every) or _due(calls, checkpoint_every):
                    stop_if_told()
                    pause(_due(calls, validate_every), _due(calls, checkpoint_every))
            stop_if_told()
        except Alarm:
            pause(validate=False, store=True)
            raise SystemExit(_TERMINATED) from None
        if calls > resumed:
            pause(not _due(calls, validate_every), not _due(calls, checkpoint_every))
        if told_to_stop():
            raise SystemExit(_TERMINATED)
    return state, History(run["rows"])


def _due(calls: int, every: int | None) -> bool:
    return every is not None and calls % every == 0


class _Recorder:
    """Turns metrics into rows one call late, so that reading them never makes a GPU wait."""

    def __init__(self, rows: list[dict[str, float]], log: Callable[[dict[str, float]], object] | None) -> None:
        self.rows, self.log, self.summary = rows, log, ""
        self.waiting: tuple[Callable[[], dict[str, float]], float] | None = None
        self.clock = time.perf_counter()

    def add(self, metrics: Metrics) -> None:
        seconds = time.perf_counter() - self.clock
        arriving = on_host(metrics)
        self.flush({})
        self.waiting = arriving, seconds

    def flush(self, scores: dict[str, float]) -> None:
        self.clock = time.perf_counter()
        if self.waiting:
            (arriving, seconds), self.waiting = self.waiting, None
            row = {"call": len(self.rows) + 1, **arriving()}
            row |= {"throughput": row["weight"] / seconds, **scores}
            self.rows.append(row)
            self.summary = (
                f"loss={row['loss']:.4g} scale={row['loss_scale']:g} lr={row['lr']:.2g} "
                f"{tqdm.format_sizeof(row['throughput'])} items/s"
            )
        elif scores:
            self.rows[-1] |= scores
            row = {"call": len(self.rows), **scores}
        else:
            return
        if self.log:
            self.log(dict(row))


def _validate(step: Step, state: State, batches: Iterable[Any], args: tuple) -> dict[str, float]:
    rows = [arriving() for arriving in [on_host(step.evaluate(state, batch, *args)) for batch in batches]]
    rows = [row for row in rows if row["weight"]]
    having = {key: [row for row in rows if key in row] for row in rows for key in row if key != "weight"}
    return {
        f"validation/{key}": sum(row[key] * row["weight"] for row in some) / sum(row["weight"] for row in some)
        for key, some in having.items()
    }


def _total(batches: Any, steps: int | None, epochs: int | None) -> int | None:
    try:
        return min(filter(None, [steps, epochs and epochs * len(batches)]), default=None)
    except TypeError:
        return steps


@contextlib.contextmanager
def _noting_sigterm(wanted: bool) -> Iterator[Callable[[], bool]]:
    received: list[int] = []
    with contextlib.ExitStack() as stack:
        if wanted and threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
            stack.callback(signal.signal, signal.SIGTERM, before or signal.SIG_DFL)
        yield lambda: bool(received)
