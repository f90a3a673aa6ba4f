"""`fmpt.fit`: checks its arguments, finds where the run stands, and hands it to the loop."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from fmpt.errors import (
    ConfigError,
    require_count,
    require_flag,
    require_function,
    require_kind,
    require_path,
)
from fmpt.loop.data import DataPosition, Reader, workers_fail_only_when_read
from fmpt.loop.history import History, Recorder, Row
from fmpt.loop.loop import Job, Loop
from fmpt.loop.resume import Progress, Store, worth_saving_frozen
from fmpt.loop.run import Callback, named
from fmpt.loop.validation import require_validation
from fmpt.runtime import interrupts
from fmpt.runtime.batch import require_batches
from fmpt.runtime.scopes import refuse_function_transforms
from fmpt.sharding.comm.vote import Vote, digest
from fmpt.state import State, bookmark_of, is_alive, layout_of, require_state, with_bookmark
from fmpt.step import recover
from fmpt.step.step import Step


class _Bookmark(NamedTuple):
    """Where the `fit` that made a state left off."""

    position: DataPosition
    reader: Reader | None  # kept open once `fit` is called repeatedly, so that no call reads earlier batches again


def fit(
    step: Step,
    state: State,
    batches: Iterable[Any],
    *,
    steps: int | None = None,
    epochs: int | None = None,
    shard: bool = False,
    args: tuple = (),
    validation: Iterable[Any] | Callable[[State], Any] | None = None,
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

    Batches are this rank's own, or whole ones if `shard` is set. `validation` is batches, or a function of the state
    that gives scores. It is run, and a checkpoint is saved in the folder `checkpoint`, every so many calls and at the
    end. A run resumes from that folder at the right batch, and saves there when it is told to stop. Rank 0 calls
    `log(row)` for each call, and every rank calls each of `callbacks` with a `Run`. docs/fit.md has the rest.
    """
    refuse_function_transforms("fmpt.fit")
    mesh = layout_of(require_state(state, "fmpt.fit")).mesh
    with recover.surviving_an_interrupt(state), interrupts.held(termination=checkpoint is not None):
        with Vote(mesh.world, "fmpt.fit") as vote:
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
                saves_frozen = worth_saving_frozen(state) if frozen is None else frozen
                store = Store(require_path("checkpoint", checkpoint), keep, saves_frozen)
            vote.submit(seed=digest(str(torch.initial_seed())))
        # Ranks that the user has seeded alike go on drawing alike.
        draws_alike = shard or vote.result.agreed("seed")
        stream = 0 if draws_alike else mesh.data_rank
        resumed = store.resume(state) if store else None
        if resumed:
            start, done, position, rows = resumed
            reader = Reader(batches, position, stream)
            first_epoch = 0
        else:
            start = state
            done = Progress()
            rows = []
            reader = _next_reader(state, batches, stream, goes_on=steps is not None and store is None)
            first_epoch = reader.position.epoch

        if steps is None and epochs is None:
            epochs = 1
        last_epoch = None if epochs is None else first_epoch + epochs - 1
        job = Job(
            step=step,
            args=tuple(args),
            shard=shard,
            steps=steps,
            last_epoch=last_epoch,
            validation=validation,
            validate_every=validate_every,
            store=store,
            checkpoint_every=checkpoint_every,
            callbacks=named(callbacks),
        )
        if done.stopped_by not in job.callbacks:
            done.stopped_by = None
        recorder = Recorder(rows, log if mesh.rank == 0 else None)
        loop = Loop(job, start, done, reader, recorder)
        hidden = not progress or mesh.rank > 0
        with tqdm(total=_total(batches, steps, epochs), initial=done.calls, unit="step", disable=hidden) as bar:
            return _run(loop, state, bar), History(rows)


def _run(loop: Loop, given: State, bar: tqdm) -> State:
    follows_a_fit = bookmark_of(given) is not None and loop.job.steps is not None
    has_ended = False
    with workers_fail_only_when_read():
        try:
            loop.run(bar)
            interrupts.stop_if_told()
            has_ended = True
        except BaseException as error:
            if loop.progress.calls and is_alive(loop.state) and not isinstance(error, SystemExit):
                error.add_note(f"fmpt.recover(state) gives the state after call {loop.progress.calls}.")
            raise
        finally:
            open_reader = None
            if has_ended and follows_a_fit and loop.job.store is None:
                open_reader = loop.reader
            else:
                loop.reader.close()
            newest = with_bookmark(loop.state, _Bookmark(loop.reader.position, open_reader))
            if not has_ended or not is_alive(given):
                recover.record_latest(given, newest)
    return newest


def _next_reader(state: State, batches: Any, stream: int, goes_on: bool) -> Reader:
    """A run that is counted in steps `goes_on` within the pass that made `state`. Any other starts a new one."""
    bookmark = bookmark_of(state)
    if bookmark is None or not goes_on:
        return Reader(batches, DataPosition(int(state.rng)), stream)
    position, reader = bookmark
    if reader is not None and reader.loader is batches and reader.position is position:
        return reader
    return Reader(batches, position, stream, is_own_position=False)


def _check_settings(counts: dict[str, Any], flags: dict[str, Any]) -> None:
    for name, count in counts.items():
        if count is not None:
            require_count(name, count)
    for name, flag in flags.items():
        require_flag(name, flag)


def _check_parts(step: Any, batches: Any, args: Any, validation: Any, log: Any, callbacks: Any) -> None:
    require_function("step", step, "a state and a batch, such as fmpt.build_step returns")
    require_kind("args", args, tuple | list, "a tuple of the step's further arguments")
    require_batches("batches", batches)
    if log is not None:
        require_function("log", log, "one row")
    require_kind("callbacks", callbacks, tuple | list, "a list of functions of a run")
    for callback in callbacks:
        require_function("callbacks", callback, "a run")
        if validation is None and getattr(callback, "needs_validation", False):
            raise ConfigError(f"Among the callbacks, {callback.__name__} has no scores to watch. Pass validation= too.")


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
