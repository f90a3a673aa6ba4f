"""Under `tp`, the ranks that split one model read the same rows. accelerate is made to take them for one process."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import accelerate.utils
import torch
from accelerate import PartialState
from accelerate.utils import recursively_apply
from torch import Tensor

from fmpt.integrations.front_ends import changed

_STOCK = {name: getattr(accelerate.utils, name) for name in ("gather", "gather_object", "reduce", "set_seed")}


class DataRanks:
    """The groups of `tp` neighbouring ranks, among `ranks`, as seen from `rank`."""

    def __init__(self, tp: int, ranks: int, rank: int) -> None:
        self.tp = tp
        self.count = max(ranks // tp, 1)  # attaching refuses a `tp` that does not divide them
        self.index = rank // tp
        self._is_first = rank % tp == 0
        self._is_counting = False

    @contextlib.contextmanager
    def counted(self) -> Iterator[None]:
        """Open a scope in which accelerate's functions count each group once, wherever they have been imported."""
        if self.tp == 1 or self._is_counting:
            yield
            return
        ours = {id(stock): self._in_the_place_of(name) for name, stock in _STOCK.items()}
        with contextlib.ExitStack() as stack:
            stack.enter_context(changed(self, "_is_counting", True))
            for names in _names_of_all_modules():
                for name, value in list(names.items()):
                    if id(value) in ours:
                        stack.callback(names.__setitem__, name, value)
                        names[name] = ours[id(value)]
            yield

    @contextlib.contextmanager
    def as_processes(self) -> Iterator[None]:
        """Open a scope in which all of accelerate and transformers see the groups. No collective may run in it."""
        if self.tp == 1:
            yield
            return
        shared = PartialState()
        with changed(shared, "num_processes", self.count), changed(shared, "process_index", self.index):
            yield

    def gather(self, tensor: Any) -> Any:
        """Do what accelerate's `gather` does among the groups."""
        if self.count == 1:
            return tensor
        return recursively_apply(self._of_first_ranks, _STOCK["gather"](tensor))

    def gather_object(self, object: Any) -> Any:
        """Do what accelerate's `gather_object` does among the groups."""
        if self.count == 1:
            return object
        return _STOCK["gather_object"](object if self._is_first else [])

    def reduce(self, tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
        """Do what accelerate's `reduce` does among the groups."""
        if reduction not in ("mean", "max") and not self._is_first:
            tensor = recursively_apply(torch.zeros_like, tensor)
        return _STOCK["reduce"](tensor, reduction, scale)

    def set_seed(self, seed: int, device_specific: bool = False, deterministic: bool = False) -> None:
        """Do what accelerate's `set_seed` does, with one seed for a group."""
        if device_specific:
            seed += self.index
        _STOCK["set_seed"](seed, deterministic=deterministic)

    def _of_first_ranks(self, gathered: Tensor) -> Tensor:
        return torch.cat(gathered.tensor_split(self.count * self.tp)[:: self.tp])

    def _in_the_place_of(self, name: str) -> Callable[..., Any]:
        @functools.wraps(_STOCK[name])
        def function(*args: Any, **kwargs: Any) -> Any:
            if not self._is_counting:  # a module that was first imported in the scope has kept it
                return _STOCK[name](*args, **kwargs)
            return getattr(self, name)(*args, **kwargs)

        return function


def _names_of_all_modules() -> Iterator[dict[str, Any]]:
    for module in list(sys.modules.values()):
        if issubclass(type(module), types.ModuleType):
            yield object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module
