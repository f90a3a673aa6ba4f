"""Under `tp`, `pp` and `cp`, groups of ranks read the same rows. accelerate is made to take each for one process."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import accelerate.utils
import torch
from accelerate import PartialState
from accelerate.utils import recursively_apply
from torch import Tensor

from fmpt.integrations.front_ends import changed, size_of
from fmpt.integrations.meshes import GROUPING, mesh_of

_STOCK = {name: getattr(accelerate.utils, name) for name in ("gather", "gather_object", "reduce", "set_seed")}


class DataRanks:
    """The groups that `keywords` make of so many `ranks`, as seen from `rank`."""

    def __init__(self, keywords: Mapping[str, Any], ranks: int, rank: int) -> None:
        mesh = mesh_of(keywords, ranks, rank)
        self.count = mesh.data_ranks
        self.index = mesh.data_rank
        self.size = ranks // mesh.data_ranks  # of each
        self.cause = " with ".join(f"{key}={size_of(keywords, key)}" for key in GROUPING if size_of(keywords, key) > 1)
        self._first_ranks = mesh.batch_leaders
        self._is_first = mesh.is_batch_leader
        self._is_counting = False

    @contextlib.contextmanager
    def counted(self) -> Iterator[None]:
        """Open a scope in which accelerate's functions count each group once, wherever they have been imported."""
        if self.size == 1 or self._is_counting:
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
        if self.size == 1:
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
        by_rank = gathered.tensor_split(self.count * self.size)
        return torch.cat([by_rank[rank] for rank in self._first_ranks])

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
