"""The loop of `fit`: train, review, save. Whenever it stops, what it holds is a run that can go on."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

from torch.utils.data import DataLoader
from tqdm import tqdm

from fmpt.errors import BatchError, DivergedError
from fmpt.loop.data.loaders import Fed, drawing, feed, has_examples, is_a_function, source_of
from fmpt.loop.data.sharing import warn_of_the_same_rows
from fmpt.loop.history import Recorder, Row
from fmpt.loop.job import Job
from fmpt.loop.run import Run, consult
from fmpt.loop.skips import Skips
from fmpt.loop.start import Bookmark, Start, Unsaved
from fmpt.loop.validation import validate
from fmpt.runtime import interrupts
from fmpt.sharding.comm.connections import Disconnected
from fmpt.sharding.comm.vote import Vote, is_known_to_all
from fmpt.state import is_alive, layout_of, lineage_of, with_lineage
from fmpt.step import health

_SOON = 10  # calls. A user's validation function is not tried first if it is due within these.


class Loop:
    """A run in progress."""

    def __init__(self, job: Job, start: Start, recorder: Recorder) -> None:
        self.job = job
        self.state = start.state
        self.progress = start.progress
        self.reader = start.reader
        self.recorder = recorder
        self._ledger = start.ledger
        self._mesh = layout_of(start.state).mesh
        self._first_call = start.progress.calls
        self._saved = dataclasses.replace(start.progress) if start.is_saved else None
        self._skips = Skips(job.step, job.args)
        self._saves_on_error = True

    def run(self, bar: tqdm) -> None:
        """Train to the end. If the run is told to stop, or anything but a step or a save fails, save before raising."""
        try:
            self._run(bar)
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            if self._can_save_after(error):
                self._save(prunes=not isinstance(error, DivergedError))
            raise

    def bookmark(self, keeps_the_reader: bool) -> Bookmark:
        """Note where the run has left off, for a later `fit` of its state."""
        unsaved = None
        if self._ledger is not None and self.progress != self._saved:
            with contextlib.suppress(RuntimeError):  # a device that has failed gives no last row
                self.recorder.newest()
            unsaved = Unsaved(lineage_of(self.state), self.progress, self.recorder.rows)
        return Bookmark.of(self.reader, keeps_the_reader, unsaved)

    def _can_save_after(self, error: BaseException) -> bool:
        world = self._mesh.world
        if isinstance(error, Disconnected | interrupts.Forced) or not is_alive(self.state):
            return False
        if interrupts.told_to_stop():
            return True
        return self._saves_on_error and (world.size == 1 or is_known_to_all(error, world))

    @contextlib.contextmanager
    def _without_a_save_on_error(self) -> Iterator[None]:
        self._saves_on_error = False
        yield
        self._saves_on_error = True

    def _run(self, bar: tqdm) -> None:
        job = self.job
        progress = self.progress
        self._require_enough_passes()
        self._try_the_metrics(bar.total)
        if progress.reviewed < progress.calls:
            self._review(validates=self._is_due(job.validate_every))
        while progress.stopped_by is None and self._train(bar):
            self._review(validates=self._is_due(job.validate_every))
            interrupts.stop_if_told()
            if verdict := self._skips.of_recent_calls(self.state):
                self._raise_diverged(verdict)
            if self._is_due(job.checkpoint_every):
                self._save()
                interrupts.stop_if_told()
        self.recorder.newest()
        # A run that has only been started again has the rows that it raised for.
        since = progress.diverged if progress.calls > progress.diverged else 0
        rows = [row for row in self.recorder.rows if row["call"] > since]
        if verdict := self._skips.of_whole_run(rows, self.state):
            self._raise_diverged(verdict)
        if progress.calls > self._first_call:
            health.warn(self.state)
        if job.validation is not None and progress.validated < progress.calls:
            self._review(validates=True)
        self._save()

    def _train(self, bar: tqdm) -> bool:
        """Make one call, and tell whether there was a batch for it."""
        with drawing:
            fed = self._next_batch()
            if fed is None:
                return False
            with self._without_a_save_on_error():
                self.state, metrics = self.job.step(self.state, fed.batch, *self.job.args)
        self.progress.calls += 1
        position = self.reader.position
        batch = self.reader.advance()
        with Vote(self._mesh.world, "fmpt.fit"):
            self.recorder.add(self.progress.calls, metrics, fed.tokens)
            self._skips.add(fed.batch, self.recorder.rows[-1] if self.recorder.rows else None)
            if self._ledger is not None:
                self._ledger.identity.data.note(position, batch)
            bar.set_postfix_str(self.recorder.summary, refresh=False)
            bar.update()
        return True

    def _raise_diverged(self, verdict: str) -> NoReturn:
        self.progress.diverged = self.progress.calls
        with Vote(self._mesh.world, "fmpt.fit"):
            raise DivergedError(f"The run does not learn: {verdict}")

    def _is_due(self, every: int | None) -> bool:
        return every is not None and self.progress.calls % every == 0

    def _next_batch(self) -> Fed | None:
        job = self.job
        reader = self.reader
        if job.steps is not None and self.progress.calls >= job.steps:
            return None
        while job.last_epoch is None or reader.position.epoch <= job.last_epoch:
            reader.prepare(self.state)
            fed = feed(self._mesh, reader.read, job.prepare, compare=self._would_show_the_same_rows())
            if fed is not None:
                if fed.is_alike:
                    warn_of_the_same_rows()
                return fed
            if not reader.position.has_begun:
                self._run_out()
                return None
            reader.end_pass()
        return None

    def _run_out(self) -> None:
        """A stream may end before `steps`. Anything else that has no batch would pass for training that was done."""
        calls = self.progress.calls
        cause = f"Epoch {self.reader.position.epoch} has no batch, after {calls} calls. "
        if is_a_function(self.job.batches):
            cause += "The function gave none on any rank"
            remedy = ". Return a batch from it, or yield several."
        else:
            cause += "A generator serves one pass"
            remedy = ", and drop_last drops a short batch. Pass a list or a loader that has batches."
        if calls and self.job.steps is not None:
            warnings.warn(f"{cause}, so fit stops.", stacklevel=7)
            return
        with Vote(self._mesh.world, "fmpt.fit"):
            raise BatchError(cause + remedy)

    def _would_show_the_same_rows(self) -> bool:
        """All ranks draw their first batch with one seed, so that of a random stream is the same by design."""
        source = source_of(self.reader.loader)
        if self.job.shard or self._mesh.data_ranks == 1 or has_examples(source):  # those have been compared
            return False
        call_to_compare = 0 if isinstance(source, DataLoader | Sequence) else 1
        return self.progress.calls - self._first_call == call_to_compare

    def _require_enough_passes(self) -> None:
        job = self.job
        if job.steps is not None or job.last_epoch is None or job.last_epoch <= self.reader.position.epoch:
            return
        with Vote(self._mesh.world, "fmpt.fit"):
            if isinstance(source_of(job.batches), Iterator):
                raise BatchError(
                    "batches is an iterator, which can be read only once, and epochs= asks for more. Pass a list or a "
                    "loader."
                )

    def _try_the_metrics(self, last_call: float | None) -> None:
        """Validate before the first step, so that a callback which watches no score raises now. Nothing is recorded."""
        job = self.job
        if not job.watchers or self.progress.stopped_by is not None:
            return
        sets = job.validation.values() if isinstance(job.validation, Mapping) else [job.validation]
        calls_left = None if last_call is None else last_call - self.progress.calls
        is_due_soon = any(calls is not None and calls <= _SOON for calls in (job.validate_every, calls_left))
        with Vote(self._mesh.world, "fmpt.fit") as vote:  # the ranks' loaders may have different lengths
            vote.submit(tries=not is_due_soon or not any(map(callable, sets)))
        if vote.result.any("tries"):
            scores = self._validate()
            for watcher in job.watchers:
                watcher.key_in(scores)

    def _validate(self) -> Row:
        job = self.job
        interrupts.stop_if_told()
        with drawing:
            return validate(job.step, self.state, job.validation, job.args, shard=job.shard)

    def _review(self, validates: bool) -> None:
        """Validation and callbacks. If they are cut short, nothing has changed, and a resumed run repeats them."""
        job = self.job
        progress = self.progress
        validates = validates and job.validation is not None
        if validates:
            self.recorder.amend(progress.calls, self._validate())
        if validates and job.callbacks and self._ledger is not None:  # so that a state that they save knows its place
            record = self._ledger.record(self.state, progress, self.reader.position)
            self.state = with_lineage(self.state, record.as_json())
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
    def _save(self, prunes: bool = True) -> None:
        ledger = self._ledger
        with Vote(self._mesh.world, "fmpt.fit"):
            self.recorder.flush()
        if ledger is None or self.progress == self._saved:
            return
        with self._without_a_save_on_error():
            with Vote(self._mesh.world, "fmpt.fit"), drawing:
                position = self.reader.exact_position()
            record = ledger.record(self.state, self.progress, position)
            self.state = ledger.store.save(self.state, record, self.recorder.rows, prunes)
        self._saved = dataclasses.replace(self.progress)
