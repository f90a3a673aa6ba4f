"""The loop of `fit`: train, review, save. Whenever it stops, what it holds is a run that can go on."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader
from tqdm import tqdm

from fmpt.loop.data import Fed, Reader, feed, source_of
from fmpt.loop.history import Recorder
from fmpt.loop.resume import Progress, Store
from fmpt.loop.run import Callback, Run, consult
from fmpt.loop.validation import validate
from fmpt.runtime import interrupts
from fmpt.runtime.locks import WatchedLock
from fmpt.sharding.comm.connections import Disconnected
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, layout_of
from fmpt.step import health
from fmpt.step.step import Step

# Loaders and steps draw from the process's generators, so runs in several threads take turns at them.
_drawing = WatchedLock()


@dataclasses.dataclass(frozen=True)
class Job:
    """What `fit` was asked to do."""

    step: Step
    args: tuple
    shard: bool
    steps: int | None
    last_epoch: int | None
    validation: Any
    validate_every: int | None
    store: Store | None
    checkpoint_every: int | None
    callbacks: dict[str, Callback]

    def prepare(self, batch: Any) -> Any:
        """Give this rank's rows of a batch that the loader gave."""
        if self.shard:
            return self.step.shard(batch)
        return batch


class Loop:
    """A run in progress."""

    def __init__(self, job: Job, state: State, progress: Progress, reader: Reader, recorder: Recorder) -> None:
        self.job = job
        self.state = state
        self.progress = progress
        self.reader = reader
        self.recorder = recorder
        self._mesh = layout_of(state).mesh
        self._first_call = progress.calls
        self._saved = dataclasses.replace(progress)
        self._is_reading = False

    def run(self, bar: tqdm) -> None:
        """Train to the end. If the loader fails or the run is told to stop, save before raising."""
        try:
            self._run(bar)
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            is_sound = not isinstance(error, Disconnected | interrupts.Forced)
            if is_sound and (self._is_reading or interrupts.told_to_stop()):
                self._save()
            raise

    def _run(self, bar: tqdm) -> None:
        job = self.job
        progress = self.progress
        if progress.reviewed < progress.calls:
            self._review(validates=self._is_due(job.validate_every))
        while progress.stopped_by is None:
            with _drawing:
                fed = self._next_batch()
                if fed is None:
                    break
                self.state, metrics = job.step(self.state, fed.batch, *job.args)
            progress.calls += 1
            self.reader.advance()
            with Vote(self._mesh.world, "fmpt.fit"):
                self.recorder.add(progress.calls, metrics, fed.tokens)
                bar.set_postfix_str(self.recorder.summary, refresh=False)
                bar.update()
            self._review(validates=self._is_due(job.validate_every))
            interrupts.stop_if_told()
            if self._is_due(job.checkpoint_every):
                self._save()
                interrupts.stop_if_told()
        if progress.calls > self._first_call:
            health.warn(self.state)
        if job.validation is not None and progress.validated < progress.calls:
            self._review(validates=True)
        self._save()

    def _is_due(self, every: int | None) -> bool:
        return every is not None and self.progress.calls % every == 0

    def _next_batch(self) -> Fed | None:
        job = self.job
        reader = self.reader
        if job.steps is not None and self.progress.calls >= job.steps:
            return None
        while job.last_epoch is None or reader.position.epoch <= job.last_epoch:
            self._is_reading = True
            fed = feed(self._mesh, reader.read, job.prepare, compare=self._would_show_the_same_rows())
            self._is_reading = False
            if fed is not None:
                if fed.is_alike:
                    warnings.warn(
                        "Every rank reads the same rows, so the ranks add cost and no data. Pass shard=True, or give "
                        "each its own with DistributedSampler(dataset, step.data_ranks, step.data_rank).",
                        stacklevel=5,
                    )
                return fed
            if not reader.position.batch:
                warnings.warn(
                    f"fit stops after {self.progress.calls} calls: epoch {reader.position.epoch} had no batch. A "
                    "generator serves one pass.",
                    stacklevel=5,
                )
                return None
            reader.end_pass()
        return None

    def _would_show_the_same_rows(self) -> bool:
        """All ranks draw their first batch with one seed, so that of a random stream is the same by design."""
        if self.job.shard or self._mesh.data_ranks == 1:
            return False
        has_an_order = isinstance(source_of(self.reader.loader), DataLoader | Sequence)
        call_to_compare = 0 if has_an_order else 1
        return self.progress.calls - self._first_call == call_to_compare

    def _review(self, validates: bool) -> None:
        """Validation and callbacks. If they are cut short, nothing has changed, and a resumed run repeats them."""
        job = self.job
        progress = self.progress
        validates = validates and job.validation is not None
        if validates:
            interrupts.stop_if_told()
            with _drawing:
                scores = validate(job.step, self.state, job.validation, job.args, shard=job.shard)
            self.recorder.amend(progress.calls, scores)
        run = Run(self.state, progress.calls, validates, self.recorder)
        memories = dict(progress.memories)
        names = list(job.callbacks)
        stopper = 0  # the last callback that stops the run, counted from 1
        if validates or names:
            with Vote(self._mesh.world, "fmpt.fit") as vote:
                for number, name in enumerate(names, 1):
                    memories[name], stops = consult(name, job.callbacks[name], run, memories.get(name, {}))
                    if stops:
                        stopper = number
                if validates:
                    self.recorder.flush()
                vote.submit(stopper=stopper)
            stopper = int(vote.result.max("stopper"))
        self.state = run.state
        progress.memories = memories
        progress.reviewed = progress.calls
        if validates:
            progress.validated = progress.calls
        if stopper:
            progress.stopped_by = names[stopper - 1]

    @interrupts.uninterrupted
    def _save(self) -> None:
        store = self.job.store
        with Vote(self._mesh.world, "fmpt.fit"), _drawing:
            self.recorder.flush()
            is_new = store is not None and self.progress != self._saved
            position = self.reader.exact_position() if is_new else self.reader.position
        if store is not None and is_new:
            store.save(self.state, self.progress, position, self.recorder.rows)
            self._saved = dataclasses.replace(self.progress)
