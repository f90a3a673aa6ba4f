"""Where a lazy weight and its views get their values, and the memory that they have while a kernel needs an address."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch import Tensor

from fmpt._compat import raw_alias
from fmpt.errors import ModelError

Fetch = Callable[[], Tensor]


class Source:
    """`fetch` gives the whole, contiguous weight. While that is held, `alias` is a view that does not own it."""

    held: Tensor | None = None
    alias: Tensor | None = None
    is_resident = False
    _views: "weakref.WeakValueDictionary[int, Any] | None" = None  # those that have an address while it is held

    def __init__(self, fetch: Fetch, label: str) -> None:
        self.fetch, self.label = fetch, label

    def whole(self) -> Tensor:
        return self.fetch() if self.held is None else self.held

    def for_a_kernel(self) -> Tensor:
        """As `whole`, for a reader that keeps no view of it. Asking for its address copies nothing."""
        return self.fetch() if self.alias is None else self.alias

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        if self.held is not None:
            yield
            return
        self._hold(self.fetch())
        try:
            yield
        finally:
            self._hold(None)

    def give_an_address(self, view: Any) -> None:
        """Give one of the weight's lazy views real memory, now and whenever the weight is held again."""
        if self._views is None:
            self._views = weakref.WeakValueDictionary()
        self._views[id(view)] = view
        view.point_at(self.alias)

    def before_a_write(self) -> None:
        raise changed_in_place(self.label)

    def _hold(self, whole: Tensor | None) -> None:
        self.held, self.alias = whole, None if whole is None else raw_alias(whole)
        for view in list(self._views.values()) if self._views else ():
            view.point_at(self.alias)


class Resident(Source):
    """A weight that this rank has whole, for kernels that would end its copy on write by asking for its address.

    They get the state's own memory. An operator that writes gets a copy, which is the weight from then on.
    """

    is_resident = True

    def __init__(self, whole: Tensor, label: str) -> None:
        super().__init__(self._refuse, label)
        self.before: Tensor | None = None  # the state's values, once an operator has written
        self._hold(whole)

    def before_a_write(self) -> None:
        if self.before is None:
            self.before = self.whole()
            self._hold(self.before.clone())

    def end(self) -> None:
        self.before = None
        self._hold(None)

    def _refuse(self) -> NoReturn:
        raise ModelError(f"{self.label} was used after its call had ended. Read it from the model, or keep a clone.")


def changed_in_place(name: str) -> ModelError:
    return ModelError(
        f"The model or loss_fn changed the weight {name} in place, which a pure step cannot allow. Compute a changed "
        "copy instead, make it a buffer, or change it between steps with state.replace(master=...)."
    )
