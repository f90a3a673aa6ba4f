"""`fmpt.fit`: checks its arguments, finds where the run stands, and hands it to the loop."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from fmpt.errors import ConfigError, require_count, require_flag, require_function, require_kind, require_path
from fmpt.loop.best import KeepBest
from fmpt.loop.data.loaders import drawing, workers_fail_only_when_read
from fmpt.loop.data.rollouts import require_data
from fmpt.loop.history import History, Recorder, Row
from fmpt.loop.job import Job
from fmpt.loop.loop import Loop
from fmpt.loop.resume import with_a_folder
from fmpt.loop.run import Callback, Setup, Watcher, named
from fmpt.loop.start import Start, without_a_folder
from fmpt.loop.store import Store
from fmpt.loop.validation import require_validation
from fmpt.runtime import interrupts
from fmpt.runtime.scopes import refuse_function_transforms
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, bookmark_of, is_alive, layout_of, require_state, with_bookmark
from fmpt.step import recover
from fmpt.step.step import Step


def fit(
    step: Step,
    state: State,
    batches: Iterable[Any] | Callable[[State], Any],
    *,
    steps: int | None = None,
    epochs: int | None = None,
    shard: bool = False,
    args: tuple = (),
    validation: Iterable[Any] | Callable[[State], Any] | Mapping[str, Any] | None = None,
    validate_every: int | None = None,
    checkpoint: str | os.PathLike | None = None,
    checkpoint_every: int | None = None,
    keep: int = 2,
    log: Callable[[Row], object] | None = None,
    progress: bool = True,
    callbacks: Sequence[Callback] = (),
    frozen: bool | None = None,
) -> tuple[State, History]:
    """Train on `batches` for `steps` calls or `epochs` passes, whichever ends first; by default one pass. Collective.

    `batches` may be a function of the state, which returns or yields the batches of one pass, as a rollout does.
    Batches are this rank's own, or whole ones if `shard` is set. `validation` is batches, or a function of the state
    that gives scores. It is run, and a checkpoint is saved in the folder `checkpoint`, every so many calls and at the
    end. The folder belongs to one run, which resumes there at the right row; another run is refused. Rank 0 calls
    `log(row)` for each call, and every rank calls each of `callbacks` with a `Run`. docs/fit.md has the rest.
    """
    refuse_function_transforms("fmpt.fit")
    mesh = layout_of(require_state(state, "fmpt.fit")).mesh
    with recover.surviving_an_interrupt(state), interrupts.held(termination=checkpoint is not None):
        with Vote(mesh.world, "fmpt.fit"):
            counts = {"steps": steps, "epochs": epochs, "keep": keep}
            counts |= {"validate_every": validate_every, "checkpoint_every": checkpoint_every}
            flags = {"shard": shard, "progress": progress}
            if frozen is not None:
                flags["frozen"] = frozen
            _check_settings(counts, flags)
            _check_parts(step, batches, args, validation, log, callbacks)
            require_validation(validation, mesh)
            store = None
            if checkpoint is not None:
                store = Store(require_path("checkpoint", checkpoint), keep, frozen, mesh)
        job = Job(
            step=step,
            batches=batches,
            args=tuple(args),
            shard=shard,
            steps=steps,
            epochs=1 if steps is None and epochs is None else epochs,
            validation=validation,
            validate_every=validate_every,
            checkpoint_every=checkpoint_every,
            callbacks=named(callbacks),
        )
        with store.held() if store else contextlib.nullcontext(), workers_fail_only_when_read():
            start = _start(job, state, store)
            total = _total(batches, job.steps, job.epochs)
            if store is None and job.epochs is not None:  # they count from the pass that the state is in
                job = dataclasses.replace(job, epochs=start.reader.position.epoch + job.epochs)
            loop = Loop(job, start, Recorder(start.rows, log if mesh.rank == 0 else None))
            stays_open = store is None and steps is not None and bookmark_of(state) is not None
            hidden = not progress or mesh.rank > 0
            with tqdm(total=total, initial=start.progress.calls, unit="step", disable=hidden) as bar:
                return _run(loop, state, bar, stays_open), History(start.rows)


def _start(job: Job, state: State, store: Store | None) -> Start:
    """Find where the run stands, and have the callbacks check their folders."""
    with drawing:
        start = without_a_folder(job, state) if store is None else with_a_folder(job, state, store)
        try:
            for watcher in job.watchers:
                watcher.prepare(Setup(start.state, job.validation, store.root if store else None, start.identity))
        except BaseException:
            start.reader.close()
            raise
    return start


def _run(loop: Loop, given: State, bar: tqdm, stays_open: bool) -> State:
    has_ended = False
    try:
        loop.run(bar)
        interrupts.stop_if_told()
        has_ended = True
    except BaseException as error:
        if loop.progress.calls and is_alive(loop.state) and not isinstance(error, SystemExit):
            error.add_note(f"fmpt.recover(state) gives the state after call {loop.progress.calls}.")
        raise
    finally:
        stays_open = stays_open and has_ended
        if not stays_open:
            loop.reader.close()
        newest = with_bookmark(loop.state, loop.bookmark(stays_open))
        if not has_ended or not is_alive(given):
            recover.record_latest(given, newest)
    return newest


def _check_settings(counts: dict[str, Any], flags: dict[str, Any]) -> None:
    for name, count in counts.items():
        if count is not None:
            require_count(name, count)
    for name, flag in flags.items():
        require_flag(name, flag)


def _check_parts(step: Any, batches: Any, args: Any, validation: Any, log: Any, callbacks: Any) -> None:
    require_function("step", step, "a state and a batch, such as fmpt.build_step returns")
    require_kind("args", args, tuple | list, "a tuple of the step's further arguments")
    require_data(batches)
    if log is not None:
        require_function("log", log, "one row")
    require_kind("callbacks", callbacks, tuple | list, "a list of functions of a run")
    for callback in callbacks:
        require_function("callbacks", callback, "a run")
        if validation is None and isinstance(callback, Watcher):
            raise ConfigError(f"Among the callbacks, {callback.__name__} has no scores to watch. Pass validation= too.")
    folders = [callback.path.resolve() for callback in callbacks if isinstance(callback, KeepBest)]
    if len(set(folders)) < len(folders):
        raise ConfigError("Two keep_best callbacks have the same folder. Give each its own.")


def _total(batches: Any, steps: int | None, epochs: int | None) -> int | None:
    """The length of the progress bar, if it can be known."""
    if epochs is None:
        return steps
    try:
        calls = epochs * len(batches)
    except TypeError:
        return steps
    if not calls:
        return steps
    if steps is None:
        return calls
    return min(steps, calls)
