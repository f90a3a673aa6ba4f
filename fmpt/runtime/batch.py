"""Batches: their pieces, what each piece weighs, and the copies that a loss gets."""

import contextvars
import dataclasses
import itertools
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fmpt.errors import BatchError, LossError, listing, require_count, require_flag, shown
from fmpt.ops.copies import to_device
from fmpt.runtime.rows import cut, rows
from fmpt.runtime.rows.leaves import ARRAYS, is_text, leaves, map_leaves, plain_tensors
from fmpt.runtime.scalars import HostCopy

IGNORED = -100  # the label that cross-entropy leaves out
_weighing = contextvars.ContextVar("fmpt_weighing", default=False)


class Microbatches(Sequence[Any]):
    """A batch that is already in pieces, of any shapes. It overrides `accum`."""

    def __init__(self, items: Iterable[Any]) -> None:
        require_batches("items", items)
        self._items = tuple(items)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"Microbatches({len(self)} pieces)"


def require_batches(name: str, value: object) -> None:
    """Refuse a value of the argument `name` that is not a loader or a list of batches."""
    if isinstance(value, Mapping | Tensor):
        raise BatchError(f"{name} takes a loader or a list of batches, not one batch. Write [batch].")
    if isinstance(value, str | bytes) or not (isinstance(value, Iterable) or hasattr(value, "__getitem__")):
        raise BatchError(f"{name}={shown(value)} is not valid. Use a loader or a list of batches.")


def group(loader: Iterable[Any], n: int, drop_last: bool = False) -> Iterable[Microbatches]:
    """Give `n` of the loader's batches at a time, as one batch. The last may be short, unless `drop_last` is set.

    >>> [list(batch) for batch in group(range(5), 2)]
    [[0, 1], [2, 3], [4]]
    """
    require_batches("loader", loader)
    require_count("n", n)
    require_flag("drop_last", drop_last)
    return Grouped(loader, n, drop_last)


@dataclasses.dataclass
class Grouped:
    """What `group` gives. It has a length, and serves more than one epoch if the loader does."""

    loader: Any
    n: int
    drop_last: bool
    pieces: int = 1  # that each of the loader's batches is cut into

    def __iter__(self) -> Iterator[Microbatches]:
        batches = iter(self.loader)
        while items := list(itertools.islice(batches, self.n)):
            if self.drop_last and len(items) < self.n:
                continue
            microbatches = []
            for item in items:
                microbatches += cut(item, self.pieces, range(self.pieces))
            yield Microbatches(microbatches)

    def __len__(self) -> int:
        if self.drop_last:
            return len(self.loader) // self.n
        return math.ceil(len(self.loader) / self.n)


def count_tokens(batch: Any, key: Any = "labels", shift: bool = True) -> int:
    """Count the labels that a token-mean loss divides by: those that are not -100.

    With `shift`, each row's first label is left out, as causal language models do. Use `shift=False` for
    encoder-decoder and masked models.

    >>> count_tokens({"labels": torch.tensor([[5, 6, 7], [8, 9, -100]])})
    3
    """
    require_flag("shift", shift)
    try:
        labels = torch.as_tensor(batch[key])
    except (LookupError, TypeError, ValueError, RuntimeError):
        found = listing(path for path, _ in leaves(batch))
        raise BatchError(
            f"count_tokens found no tensor {shown(key)} in the batch, among {found}. Pass key= with the labels' name."
        ) from None
    if shift and not labels.ndim:
        raise BatchError(f"batch[{key!r}] is one number, which cannot be shifted. Pass shift=False, or another key.")
    if shift:
        labels = labels[..., 1:]
    count = (labels != IGNORED).sum()
    if count.is_cuda and _weighing.get():
        return cast(int, count)  # the step reads all its counts at once
    return int(count)


def weigh(weight: Callable[[Any], Any] | None, microbatches: Iterable[Any]) -> list[float]:
    """Give what each microbatch weighs: its rows by default.

    Counts that are on a GPU are read together, in one wait.
    """
    if weight is None:
        return list(map(rows, microbatches))
    values = []
    token = _weighing.set(True)
    try:
        for microbatch in microbatches:
            if rows(microbatch):
                values.append(weight(microbatch))
            else:
                values.append(0)
    finally:
        _weighing.reset(token)
    for value in values:
        if not isinstance(value, SupportsFloat) or math.prod(getattr(value, "shape", ())) != 1:
            raise _bad_weight(value)
    numbers = HostCopy(values).numbers()
    for value, number in zip(values, numbers, strict=True):
        if not 0 <= number < math.inf:
            raise _bad_weight(value)
    return numbers


def _bad_weight(value: object) -> BatchError:
    return BatchError(f"weight(microbatch) gave {value!r}. It must give one finite count that is not negative.")


class LabelCheck:
    """Refuses labels that hold -100, where a loss whose count cannot be seen would be averaged by rows."""

    def __init__(self) -> None:
        self._has_passed = False

    def require_none_ignored(self, microbatches: Iterable[Any]) -> None:
        """Raise if any tensor of these microbatches holds -100."""
        for path, leaf in itertools.chain.from_iterable(map(leaves, microbatches)):
            # Reading a tensor that is on the GPU already would wait for it, so those are read in the first call only.
            if isinstance(leaf, Tensor) and (leaf.is_cpu or not self._has_passed) and _holds_ignored(leaf):
                raise LossError(
                    f"{path} holds -100, and the loss takes a mean whose count fmpt cannot see, as inside a kernel, so "
                    "microbatches and ranks cannot be weighed. Tell build_step what it counts: "
                    "weight=fmpt.count_tokens for a causal model's tokens, or else a function of the batch."
                )
        self._has_passed = True


def _holds_ignored(leaf: Tensor) -> bool:
    return leaf.dtype in (torch.int64, torch.int32) and bool((leaf == IGNORED).any())


def for_loss(batch: Any, device: torch.device) -> Any:
    """Give the batch as `loss_fn` gets it: on the device, and its own to change."""
    tensors = plain_tensors(batch)
    if not tensors:
        return map_leaves(lambda _, leaf: _own_copy(leaf, device), batch)
    copies = [_own_copy(tensor, device) for tensor in tensors]
    if type(batch) is dict:
        return dict(zip(batch, copies, strict=True))
    return type(batch)(copies)


def _own_copy(leaf: Any, device: torch.device) -> Any:
    if not isinstance(leaf, Tensor):
        if isinstance(leaf, PackedSequence):
            return leaf.to(device)  # type: ignore[arg-type]
        return leaf
    if leaf.device == device:
        own = leaf.detach().clone()
    else:
        own = to_device(leaf.detach(), device)
    return own.requires_grad_(leaf.requires_grad)


def checksum(pieces: Iterable[Any]) -> int:
    """Compute a number that differs, almost surely, between batches that differ.

    Leaves on a GPU are read in one wait.
    """
    found = [leaf for _, leaf in leaves(list(pieces))]
    copies = []
    gpus = set()
    for leaf in found:
        if isinstance(leaf, Tensor):
            copies.append(leaf.detach().to_dense().to("cpu", non_blocking=True))
            if leaf.is_cuda:
                gpus.add(leaf.device)
    for device in gpus:
        torch.cuda.current_stream(device).synchronize()
    total = 0
    for values in copies:
        values = values.reshape(-1).clone(memory_format=torch.contiguous_format)
        total = zlib.crc32(values.view(torch.uint8).numpy().data, total)
    for leaf in found:
        if isinstance(leaf, np.ndarray):
            total = zlib.crc32(repr(leaf.tolist()).encode(), total)
        elif isinstance(leaf, str | int | float) or is_text(leaf):
            total = zlib.crc32(repr(leaf).encode(), total)
    return total


class Extent(NamedTuple):
    """How large a batch is: its rows, and the values of its largest leaf, or of its largest one of whole numbers."""

    rows: float
    values: float


def extent(pieces: Iterable[Any]) -> Extent:
    """Measure some pieces of a batch together."""
    count = values = 0
    for piece in pieces:
        tensors = plain_tensors(piece) or [leaf for _, leaf in leaves(piece) if isinstance(leaf, Tensor)]
        whole_numbers = [tensor for tensor in tensors if not tensor.is_floating_point() and tensor.ndim > 1]
        count += rows(piece)
        values += max(map(Tensor.numel, whole_numbers or tensors), default=0)
    return Extent(count, values)


def kind_of(batch: Any, args: Iterable[Any]) -> int:
    """Give a number for the calls that should take one path: by the batch's keys and flags, and the zeros in `args`."""
    keys: list[Any]
    if tensors := plain_tensors(batch):
        keys = sorted(map(str, batch)) if type(batch) is dict else [tensors[0].ndim]
    else:
        without_indices = {(re.sub(r"\[\d+\]", "", path), leaf is True, leaf is None) for path, leaf in leaves(batch)}
        keys = sorted(without_indices)
    are_zero = [isinstance(arg, int | float | None) and not arg for arg in args]
    return zlib.crc32(repr((keys, are_zero)).encode())


def shapes(batch: Any) -> list[tuple[int, ...]]:
    """List the shapes of a batch's tensors and arrays."""
    return [tuple(leaf.shape) for _, leaf in leaves(batch) if isinstance(leaf, ARRAYS)]


def size(batch: Any) -> int:
    """Count the values in all of a batch's tensors and arrays."""
    return sum(map(math.prod, shapes(batch)))


def on_device(argument: Any, device: torch.device) -> Any:
    """Move the tensors in an argument of a step to `device`. One that has none to move stays the very same object."""

    def move(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return to_device(leaf, device)

    for _, leaf in leaves(argument):
        if isinstance(leaf, Tensor) and leaf.device != device:
            return map_leaves(move, argument)
    return argument
