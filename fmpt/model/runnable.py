"""What a call needs of the model that it runs on, whether that is a working copy or the user's own object."""

import abc
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fmpt.model.addressed import Addressed
from fmpt.model.attributes import Edits
from fmpt.model.binding import Binding
from fmpt.model.index import ModelIndex
from fmpt.runtime.scopes import Scope
from fmpt.sharding.layout.layout import Layout

Prepare = Callable[[Any, Layout], Any]


class Runnable(abc.ABC):
    """A model without weights of its own. Each call uses it in the order `bind`, `call`, `edits`, `restore`."""

    index: ModelIndex  # of the model as the `prepare` hooks have left it

    def __init__(self) -> None:
        self.checked: weakref.WeakSet[Any] = weakref.WeakSet()  # the losses whose graphs were looked through
        self.hooked: tuple[object, set[str]] = None, set()  # the last step, and the weights that it put hooks on
        self.kept: dict[type, Any] = {}  # what hooks keep for as long as this copy lasts, by its class
        self.addressed = {training: Addressed(training) for training in (False, True)}

    @abc.abstractmethod
    def bind(self, weights: Sequence[Tensor], buffers: Mapping[str, Tensor], edits: Edits) -> Any:
        """Take a state's weights, buffers and attributes. Gives the model, which may be used during `call`."""

    @abc.abstractmethod
    def call(self, function: Callable[[], None]) -> None:
        """Run `function` while the model's modules hold what was bound."""

    @abc.abstractmethod
    def module(self, name: str) -> nn.Module:
        """Find a module by its name in the user's model."""

    @abc.abstractmethod
    def in_eval_mode(self) -> Scope:
        """Give the scope of a call that does not train."""

    @abc.abstractmethod
    def random_numbers(self) -> Scope:
        """Give the scope in which the model draws. Entering it gives a function that seeds the generators."""

    @abc.abstractmethod
    def buffers(self) -> dict[str, Any]:
        """Give the buffers as they are now, during `call`. The model may have replaced some."""

    @abc.abstractmethod
    def edits(self, old: Edits, is_weight: Callable[[Tensor], bool]) -> Edits:
        """Give the attributes that the model has changed, for the new state."""

    @abc.abstractmethod
    def restore(self) -> bool:
        """Undo the call. Gives whether the model is fit for another."""


class Bound(NamedTuple):
    """One state inside a call."""

    model: Any
    runnable: Runnable
    binding: Binding
