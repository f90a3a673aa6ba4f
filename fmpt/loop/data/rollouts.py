"""Data that is a function of the state. Each call of it makes one *rollout*: the batches of one pass."""

import collections
import inspect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from fmpt.errors import BatchError
from fmpt.loop.data.loaders import END, DataPosition, generator_states, is_a_function, rewind_generators
from fmpt.loop.data.pending import Pending
from fmpt.loop.data.reader import Reader, Streams
from fmpt.runtime import rng
from fmpt.runtime.batch import Grouped, require_batches
from fmpt.runtime.rows.leaves import is_text, map_leaves
from fmpt.sharding.comm.devices import as_current
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, layout_of

_MOST_BATCHES = 4096  # of one rollout. A generator that gives more is taken to have no end.


def require_data(batches: Any) -> None:
    """Refuse anything but a loader, a list of batches, or a function of the state."""
    if not is_a_function(batches):
        require_batches("batches", batches)
        return
    try:
        inspect.signature(batches).bind(None)
    except TypeError:
        raise BatchError(
            "batches is a function, so fit would call it with the state alone, which it does not take. Write "
            "`def batches(state)`, or call it yourself and pass the loader that it gives."
        ) from None
    except ValueError:  # a built-in need not have a signature
        pass


def reader_of(batches: Any, position: DataPosition, streams: Streams) -> Reader:
    """Make the reader of any kind of data."""
    if is_a_function(batches):
        return RolloutReader(batches, position, streams)
    return Reader(batches, position, streams)


class RolloutReader(Reader):
    """Calls the function as each pass begins. No later state can make that rollout again, so `position` holds it."""

    def __init__(self, function: Any, position: DataPosition, streams: Streams) -> None:
        super().__init__(function, position._replace(pending=Pending.of(position.pending)), streams)
        rewind_generators(function, position.generators)

    def prepare(self, state: State) -> None:
        """Make a rollout, unless one has begun. All of it is made now, while `state` is neither stale nor donated."""
        if self.position.has_begun:
            return
        layout = layout_of(state)
        with Vote(layout.mesh.world, "fmpt.fit"), as_current(layout.device), rng.borrowed(layout.device) as seed:
            seed(rng.derive(int(state.rng), "rollout", self.streams.order))
            batches = _batches_in(self.loader(state))
        self.position = self.position._replace(pending=Pending(batches))

    def read(self) -> Any:
        """Give the next batch of this rollout, or `END`."""
        return next(iter(self._pending()), END)

    def advance(self) -> Any:
        """Count the batch that was read as trained on, and give it."""
        batch = self.read()
        position = self.position
        if not position.has_begun:
            position = position._replace(generators=generator_states(self.loader))
        self.position = position._replace(batch=position.batch + 1, pending=Pending(self._pending()[1:]))
        return batch

    def _pending(self) -> tuple[Any, ...]:
        return self.position.pending.batches


def _batches_in(result: Any) -> tuple[Any, ...]:
    if result is None:
        raise BatchError("The function that was given as batches returned None. Return a batch, or yield several.")
    if not _is_several(result):
        return (result,)
    if not isinstance(result, list | collections.deque):
        result = _copied(result)
    batches = tuple(itertools.islice(result, _MOST_BATCHES + 1))
    if len(batches) > _MOST_BATCHES:
        raise BatchError(
            f"The function that was given as batches gave over {_MOST_BATCHES} from one state. Let it end after one "
            "rollout: fit then calls it again, with the newest state."
        )
    return batches


def _is_several(result: Any) -> bool:
    """A list of unlike tensors is one batch, such as the `[inputs, labels]` that a `DataLoader` gives."""
    if type(result) is not list:
        return isinstance(result, Iterator | DataLoader | IterableDataset | Grouped | collections.deque)
    if is_text(result):
        return False
    return len({(member.ndim, member.dtype) for member in result if isinstance(member, Tensor)}) <= 1


def _copied(batches: Iterable[Any]) -> Iterator[Any]:
    """A generator may fill one dict or one tensor again for each batch. What it gives again unchanged is held once."""
    copies: dict[int, Tensor] = {}  # by the id of the original

    def copy_of(path: str, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return leaf.copy()
        if type(leaf) is not Tensor or leaf.layout != torch.strided or leaf.is_nested or leaf.requires_grad:
            return leaf
        if id(leaf) not in copies or not _are_equal(copies[id(leaf)], leaf):
            copies[id(leaf)] = leaf.clone()
        return copies[id(leaf)]

    for batch in batches:
        yield map_leaves(copy_of, batch)


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return (one.dtype, one.device) == (other.dtype, other.device) and torch.equal(one, other)
