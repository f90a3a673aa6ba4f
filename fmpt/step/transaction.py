"""The scope of one call of a step: all ranks leave it together, and a donated state is spent only if it was written."""

from types import TracebackType
from typing import Self

from fmpt.runtime.scopes import refuse_function_transforms
from fmpt.sharding.collectives.commit import Commit
from fmpt.sharding.comm.devices import as_current
from fmpt.sharding.comm.vote import Transaction, Vote
from fmpt.state import State, donate, layout_of, require_state, revived
from fmpt.step import recover


class StepTransaction(Transaction):
    """The scope of a call, whose vote is the last of three. `updates` says that an update follows the gradients.

    Inside, the state's GPU is the current one, whichever thread calls.
    """

    def __init__(self, call: str, state: State, donates: bool = False, updates: bool = False) -> None:
        refuse_function_transforms(call)
        super().__init__(layout_of(require_state(state, call)).mesh.world, call)
        self.state = state
        self.donates = donates
        self.updates = updates
        self.has_written = False  # outside a commit
        self._expected: Commit | None = None
        self._commits: list[Commit] = []
        self._on_device = as_current(layout_of(state).device)

    def __enter__(self) -> Self:
        super().__enter__()
        self._on_device.__enter__()
        return self

    def expect_update(self, state: State) -> None:
        """Note that the ranks now go on to an update of `state`, whatever may happen to one of them."""
        if self.updates:
            self._expected = Commit(state.params, self.pending_collectives)

    def commit(self, state: State) -> Commit:
        """Begin an update. If a transform has held a vote or made an update, the ranks first meet again."""
        if self._expected is None or not self.pending_collectives:
            with Vote(self.group, self.call):
                pass
            self._expected = Commit(state.params, self.pending_collectives)
        self._commits.append(self._expected)
        self._expected = None
        return self._commits[-1]

    def output(self, new: State) -> State:
        """Give the state to return once the scope has ended well, and end the life of a donated one."""
        if not self.donates:
            return new
        donate(self.state)
        new = revived(new)
        recover.record_latest(self.state, new)
        return new

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        failed = True
        try:
            super().__exit__(kind, error, trace)
            failed = error is not None
        finally:
            self._on_device.__exit__(None, None, None)
            if failed and self.donates and self._may_have_written():
                donate(self.state)

    def _may_have_written(self) -> bool:
        return self.has_written or any(commit.wrote() for commit in self._commits)
