"""What one rank writes of a checkpoint. Each value is written once: ranks that hold the same share out the work."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmpt.checkpoint import files
from fmpt.ops.stored import NOTHING, Stored, codec_of, copied, decoded
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import HOST, Bucket, Layout, ParamInfo
from fmpt.sharding.layout.originals import FrozenWeights
from fmpt.state import State, layout_of
from fmpt.step.contents import contents


class _Held(NamedTuple):
    """A tensor in the state's memory. One that is encoded is decoded only as it is written."""

    stored: Stored
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype if isinstance(self.stored, Tensor) else torch.float32

    def on_host(self) -> "_Held":
        return self._replace(stored=copied(self.stored, HOST))

    def read(self) -> Tensor:
        if isinstance(self.stored, Tensor):
            return self.stored
        return decoded(self.stored)[: self.shape[0]]


class _OnDisk(NamedTuple):
    """The exact values of a frozen weight, which are read only as they are written."""

    values: Callable[[], Any]
    span: slice
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.span.stop - self.span.start,)

    def on_host(self) -> "_OnDisk":
        return self

    def read(self) -> Tensor:
        return self.values()[self.span].to(self.dtype)


class Part(NamedTuple):
    """The contents of one file."""

    tensors: dict[str, _Held | _OnDisk]
    starts: dict[str, int]  # for each piece of a weight, where it begins in the flattened part of `cell`
    cell: tuple[int, ...]

    def on_host(self) -> "Part":
        """Give a copy that shares no memory with the state."""
        return self._replace(tensors={key: values.on_host() for key, values in self.tensors.items()})

    def write(self, file: Path) -> dict[str, Any]:
        """Write the file, and give its record."""
        by_width = dict(sorted(self.tensors.items(), key=lambda entry: -entry[1].dtype.itemsize))  # to stay aligned
        forms = {key: (values.dtype, values.shape) for key, values in by_width.items()}
        record = files.write(file, forms, (values.read() for values in by_width.values()))
        return record | {"starts": self.starts, "cell": self.cell}


def changing(state: State, others: dict[str, Tensor]) -> Part:
    """Give this rank's part of all that steps change, with some `others` tensors."""
    layout = layout_of(state)
    part = Part({key: _Held(tensor, tuple(tensor.shape)) for key, tensor in others.items()}, {}, layout.mesh.place)
    for path, item in contents(state).items():
        if not isinstance(item, Flat):
            if layout.mesh.rank == 0:
                part.tensors[path] = _Held(item, tuple(item.shape))
        elif path != "params":  # the trainable ones follow from the masters
            for weight, share in _own_shares(layout, layout.trainable):
                _add(part, f"{path}/{weight.name}", *item.held(weight, share))
    return part


def frozen(weights: FrozenWeights, names: Collection[str]) -> Part:
    """Give this rank's part of the frozen weights `names`, exact."""
    layout = weights.layout
    part = Part({}, {}, layout.mesh.place)
    for weight, share in _own_shares(layout, layout.buckets[len(layout.trainable) :]):
        if weight.name not in names:
            continue
        key = f"params/{weight.name}"
        _add(part, key, *weights.params.held(weight, share))
        dtype = weights.dtype(weight)
        if key in part.tensors and dtype is not None:
            start, stop = weight.overlap(share)
            first, _ = weight.overlap(layout.span(layout.buckets[weight.bucket], "master"))
            own = functools.partial(weights.own_part, weight)
            part.tensors[key] = _OnDisk(own, slice(start - first, stop - first), dtype)
    return part


def _own_shares(layout: Layout, buckets: Iterable[Bucket]) -> Iterator[tuple[ParamInfo, slice]]:
    for bucket in filter(layout.is_primary_copy, buckets):
        for weight in bucket.weights:
            yield weight, layout.share(bucket)


def _add(part: Part, key: str, stored: Stored, span: slice) -> None:
    if len(stored) and codec_of(stored) != NOTHING:
        part.tensors[key] = _Held(stored, (span.stop - span.start,))
        part.starts[key] = span.start
