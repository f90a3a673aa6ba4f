"""Where a lazy weight and its views get their values, and the memory that they have while a kernel needs an address."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from fmpt._compat import raw_alias, read_address
from fmpt.errors import ModelError
from fmpt.runtime.lazy.seals import sealed

Fetch = Callable[..., Tensor]


class Source:
    """Gives a lazy weight's values.

    `fetch` gives the full, contiguous weight. While that is held, `alias` is a view that does not own it.
    """

    held: Tensor | None = None
    alias: Tensor | None = None
    is_resident = False
    _views: "weakref.WeakValueDictionary[int, Any] | None" = None  # those that have an address while it is held
    _scopes: frozenset[contextlib.ExitStack] = frozenset()  # those for which it is held

    def __init__(self, fetch: Fetch, label: str) -> None:
        self.fetch = fetch
        self.label = label

    def whole(self) -> Tensor:
        """Give the full weight: the one that is held, or else a newly fetched one."""
        if self.held is None:
            return self.fetch()
        return self.held

    def for_a_kernel(self) -> Tensor:
        """Give the full weight to a reader that keeps no view of it. Asking for its address copies nothing."""
        if self.alias is None:
            return self.fetch()
        return self.alias

    def hold_for(self, scope: contextlib.ExitStack) -> None:
        """Keep the weight at one address until `scope` ends, and any other for which it is held."""
        if scope in self._scopes:
            return
        if not self._scopes:
            self._holding = contextlib.ExitStack()
            self._holding.enter_context(self._held_and_sealed())
        self._scopes |= {scope}
        scope.callback(self._leave, scope)

    def give_an_address(self, view: Any) -> None:
        """Give one of the weight's lazy views real memory, now and whenever the weight is held again."""
        if self._views is None:
            self._views = weakref.WeakValueDictionary()
        self._views[id(view)] = view
        view.point_at(self.alias)

    def before_a_write(self) -> None:
        """Prepare for an operator that writes to the weight. One that is fetched cannot be written."""
        raise changed_in_place(self.label)

    def replaced(self, view: Any, values: Tensor) -> "Source":
        """Give the source of `view` once its `.data` has been set to `values`."""
        raise changed_in_place(self.label)

    @contextlib.contextmanager
    def _held_and_sealed(self) -> Iterator[None]:
        self._hold(self.fetch())
        try:
            with sealed(self.label, self.for_a_kernel()):
                yield
        finally:
            self._hold(None)

    def _leave(self, scope: contextlib.ExitStack) -> None:
        self._scopes -= {scope}
        if not self._scopes:
            self._holding.close()

    def _hold(self, full: Tensor | None) -> None:
        self.alias = None if full is None else raw_alias(full)
        self.held = full
        if self._views:
            for view in list(self._views.values()):
                view.point_at(self.alias)


class Resident(Source):
    """A weight that this rank has whole, for kernels that would end its copy on write by asking for its address.

    They get the state's own memory. An operator that writes gets a copy, which is the weight from then on.
    """

    is_resident = True

    def __init__(self, full: Tensor, label: str) -> None:
        super().__init__(self._refuse, label)
        self._hold(full)
        self.original = super().for_a_kernel()  # the memory that it began in

    def for_a_kernel(self) -> Tensor:
        """Give the weight's present memory, without copying it."""
        if read_address(self.whole()) != read_address(super().for_a_kernel()):  # a write to a view has made a copy
            self._hold(self.held)
        return super().for_a_kernel()

    def hold_for(self, scope: contextlib.ExitStack) -> None:
        """Hold the weight in its present memory until `scope` ends."""
        self.for_a_kernel()
        super().hold_for(scope)

    def has_moved(self) -> bool:
        """Tell whether the weight has left the memory that it began in."""
        return read_address(self.whole()) != read_address(self.original)

    def before_a_write(self) -> None:
        """Copy the weight, unless it has already left the state's memory."""
        if not self.has_moved():
            self._hold(self.whole().clone())

    def replaced(self, view: Any, values: Tensor) -> Source:
        """Give a source over a copy of `values`, for `view` alone."""
        if self._views:
            self._views.pop(id(view), None)
        return Resident(values.clone(memory_format=torch.contiguous_format), self.label)

    def end(self) -> None:
        """Let go of the memory, after the call. Any later read raises."""
        self._hold(None)

    def _held_and_sealed(self) -> Any:
        if self.has_moved():
            return contextlib.nullcontext()
        return sealed(self.label, self.original)

    def _refuse(self) -> NoReturn:
        raise ModelError(f"{self.label} was used after its call had ended. Read it from the model, or keep a clone.")


def changed_in_place(name: str) -> ModelError:
    """Make the error for a weight that was written during a call."""
    return ModelError(
        f"The model or loss_fn changed the weight {name} in place, which a pure step cannot allow. Compute a changed "
        "copy instead, make it a buffer, or change it between steps with state.replace(master=...)."
    )
