"""Prepares the samplers of a loader of held-out data for one pass, so that the ranks can see each example once.

A distributed sampler repeats examples until all ranks have equally many. Those are left out before they are loaded, so
batches may have any structure. Any other sampler shuffles alike on all ranks.
"""

import contextlib
import itertools
from collections.abc import Iterator
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from fmpt._compat import forget_workers
from fmpt.checkpoint import tagged
from fmpt.errors import BatchError
from fmpt.loop.data.loaders import generators_of, one_pass, parts_of
from fmpt.runtime import generators
from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.comm.vote import Vote

# What the samplers of torch and of Accelerate call their own part of the data, and the number of parts.
_NAMES_OF_PARTS = ("rank", "num_replicas"), ("process_index", "num_processes")

Key = int | str  # stands for an example's index among the ranks


class _Slot(NamedTuple):
    """The attribute of a loader from which it draws indices, or batches of them."""

    owner: Any
    name: str
    sampler: Any

    def division(self) -> tuple[int, int] | None:
        """Give which part of the data this draws, and of how many, if a distributed sampler is in it."""
        for sampler, names in itertools.product(parts_of(self.sampler), _NAMES_OF_PARTS):
            part, parts = (getattr(sampler, name, None) for name in names)
            if isinstance(part, int) and isinstance(parts, int) and not isinstance(sampler, Dataset):
                return part, parts
        return None

    def is_a_batch(self, draw: Any) -> bool:
        """Tell whether something that the sampler gave is a batch of indices, and not just one."""
        if isinstance(draw, Tensor | np.ndarray):
            return draw.ndim > 0
        return isinstance(draw, list) or self.name == "batch_sampler"

    def keys(self, draws: list[Any]) -> list[Key]:
        """List the examples of some draws, in order."""
        indices = []
        for draw in draws:
            indices += list(draw) if self.is_a_batch(draw) else [draw]
        return list(map(_key_of, indices))

    def only(self, draws: list[Any], are_kept: list[bool]) -> list[Any]:
        """Give the draws without some examples. A batch that is left with none is dropped."""
        flags = iter(are_kept)
        kept = []
        for draw in draws:
            if not self.is_a_batch(draw):
                kept += [draw] * next(flags)
                continue
            indices = [index for index in draw if next(flags)]
            if indices:
                kept.append(indices)
        return kept


class _Listed(list):
    """Stands in for a sampler: it gives the draws that were listed, and has the sampler's attributes."""

    sampler: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sampler, name)


def require_fitting_samplers(argument: str, loader: Any, mesh: Mesh) -> None:
    """Refuse a distributed sampler that divides the data among other ranks than these."""
    for part, parts in filter(None, map(_Slot.division, _slots_of(loader))):
        if parts > 1 and (part, parts) != (mesh.data_rank, mesh.data_ranks):
            raise BatchError(
                f"{argument} has a sampler for part {part} of {parts}, and this rank reads part {mesh.data_rank} of "
                f"{mesh.data_ranks}. Give it step.data_ranks and step.data_rank, or use no sampler."
            )


@contextlib.contextmanager
def for_one_pass(argument: str, loader: Any, mesh: Mesh, call: str) -> Iterator[list[Key] | None]:
    """Prepare the loader's samplers, and put them back afterwards. Collective.

    If they divide the data among the ranks, this gives the examples that will be loaded, rank after rank. Else None.
    """
    with contextlib.ExitStack() as stack:
        with Vote(mesh.world, call) as vote:
            require_fitting_samplers(argument, loader, mesh)
            slots = _slots_of(loader)
            dividing = [slot for slot in slots if slot.division()]
            shuffling = [each for slot in slots for each in generators_of(slot.sampler)]
            vote.submit(dividing=len(dividing), shuffling=len(shuffling))
        for generator in shuffling:
            stack.callback(generators.set_state, generator, generators.get_state(generator))
        if not vote.result.agreed("dividing"):
            raise BatchError("Only some ranks' loaders have a distributed sampler. Build them alike on every rank.")
        if not dividing:
            if shuffling and vote.result.agreed("shuffling"):
                _shuffle_alike(shuffling, mesh, call)
            yield None
            return
        examples = []
        for slot in dividing:
            examples += _leave_out_repeats(slot, mesh, call, stack)
        yield examples


def _slots_of(loader: Any) -> list[_Slot]:
    """Find where the loader draws its indices: in its `DataLoader`s, or else in the first sampler that it holds."""
    parts = parts_of(loader)
    slots = []
    for part in parts:
        if isinstance(part, DataLoader) and "sampler" in vars(part):
            name = "sampler" if part.batch_sampler is None else "batch_sampler"
            slots.append(_Slot(part, name, vars(part)[name]))
    if slots:
        return slots
    for part in parts:
        for name, value in getattr(part, "__dict__", {}).items():
            if isinstance(value, Sampler):
                return [_Slot(part, name, value)]
    return []


def _shuffle_alike(shuffling: list[Any], mesh: Mesh, call: str) -> None:
    states = tagged.encode(list(map(generators.get_state, shuffling)))
    first = mesh.world.all_gather_object(states if mesh.rank == 0 else None)[0]
    with Vote(mesh.world, call):
        for generator, state in zip(shuffling, tagged.decode(first), strict=True):
            generators.set_state(generator, state)


def _leave_out_repeats(slot: _Slot, mesh: Mesh, call: str, stack: contextlib.ExitStack) -> list[Key]:
    """Have the slot give only this rank's examples until `stack` ends. Gives all ranks' examples."""
    with Vote(mesh.world, call):
        draws = list(one_pass(slot.sampler))
        own = slot.keys(draws)
    everyones = mesh.world.all_gather_object(own if mesh.is_batch_leader else None)
    by_rank = [everyones[rank] for rank in mesh.batch_leaders]
    are_kept = _first_occurrences(by_rank)
    with Vote(mesh.world, call):
        if own != by_rank[mesh.data_rank]:
            raise BatchError("Ranks that must read the same rows have samplers that differ. Give all the same seed.")
        listed = _Listed(slot.only(draws, are_kept[mesh.data_rank]))
        listed.sampler = slot.sampler
        stack.callback(_put, slot, slot.sampler)
        _put(slot, listed)
    return list(itertools.compress(itertools.chain(*by_rank), itertools.chain(*are_kept)))


def _first_occurrences(by_rank: list[list[Key]]) -> list[list[bool]]:
    """Mark each example once. The ranks take turns, so the repeats at their ends are the ones that go."""
    seen = set()
    are_first: list[list[bool]] = [[] for _ in by_rank]
    for turn in itertools.zip_longest(*by_rank):
        for flags, key in zip(are_first, turn, strict=True):
            if key is not None:
                flags.append(key not in seen)
                seen.add(key)
    return are_first


def _put(slot: _Slot, sampler: Any) -> None:
    forget_workers(slot.owner)  # persistent ones keep the sampler that they started with
    vars(slot.owner)[slot.name] = sampler  # a DataLoader refuses setattr


def _key_of(index: Any) -> Key:
    if isinstance(index, Integral | Tensor):
        return int(index)
    return repr(index)
