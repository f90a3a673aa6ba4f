"""The exact values of frozen weights that a layout holds only rounded, in 16 bits or in 4.

A rank keeps the part that it would have masters for, in a temporary file, which takes memory only when it is read. An
original counts for as long as the compute weights are those that it was rounded to. So whatever changes those, such as
`state.replace` or a `tree_map`, need not know of it.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fmpt.errors import ConfigError
from fmpt.sharding.comm.group import ALONE, Group
from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout import fingerprints, flat, split
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import HOST, Bucket, Layout, ParamInfo
from fmpt.sharding.layout.split import Box

Read = Callable[[Box], Tensor]
_CALL = "a look at the frozen weights"


class Fingerprints(NamedTuple):
    """Those of a frozen weight's exact values, and of its compute weights."""

    exact: int
    rounded: int


class Original(NamedTuple):
    """One weight's exact values. With neither a `part` nor a `file`, this rank's compute weights are exact."""

    fingerprints: Fingerprints
    part: Tensor | None = None
    file: Read | None = None  # reads the whole weight from the file that it came from


Originals = dict[str, Original]  # by name. All ranks have the same names.


class Keeper:
    """Fills in the frozen weights of a state that is being built, and keeps what their rounding loses."""

    def __init__(self, params: Flat) -> None:
        self.params = params
        self.layout = params.layout
        self._exact: dict[str, int] = {}  # this rank's terms of the fingerprints
        self._rounded: dict[str, int] = {}
        self._parts: dict[str, Tensor] = {}
        self._files: dict[str, Read] = {}
        self._failure: Exception | None = None

    def put(self, weight: ParamInfo, read: Read, file: Read | None = None) -> None:
        """Write this rank's part of `weight`, given a reader of the whole. No copy is kept of what `file` has."""
        reader = _LastRead(read)
        self.params.fill(weight, reader)
        name = weight.name
        self._rounded[name] = fingerprints.term_of(self.layout, weight, fingerprints.own_part(self.params, weight))
        self._exact[name] = self._rounded[name]
        if reader.values is None or not _may_round(self.layout.buckets[weight.bucket], reader.values.dtype):
            return
        part = _cut_out(self.layout, weight, reader, reader.values.device)
        self._exact[name] = fingerprints.term_of(self.layout, weight, part)
        if self._exact[name] == self._rounded[name]:
            return
        try:
            if file is not None and torch.equal(_cut_out(self.layout, weight, file, part.device), part):
                self._files[name] = file
            else:
                self._parts[name] = on_disk(_narrowed(part))
        except Exception as error:  # the other ranks may be on their way into a collective
            self._failure = error

    def finish(self, call: str) -> tuple[Originals, dict[str, int]]:
        """Give the originals, and the fingerprint of each weight that was put. Collective."""
        with Vote(self.layout.mesh.world, call):
            if self._failure is not None:
                raise self._failure
        exact = fingerprints.totals(self.layout, self._exact)
        rounded = fingerprints.totals(self.layout, self._rounded)
        originals = {}
        for name in exact:
            if exact[name] != rounded[name]:
                both = Fingerprints(exact[name], rounded[name])
                originals[name] = Original(both, self._parts.get(name), self._files.get(name))
        return originals, exact


class _LastRead:
    """Reads as `read` does, but not the same box twice in a row."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self._box: Box | None = None
        self.values: Tensor | None = None

    def __call__(self, box: Box) -> Tensor:
        if self.values is None or box != self._box:
            self.values = self._read(box)
            self._box = box
        return self.values


def _may_round(bucket: Bucket, dtype: torch.dtype) -> bool:
    """A state holds nothing wider than fp32, and so neither do the originals."""
    if bucket.codec is not None:
        return True
    return bucket.dtype in (torch.float16, torch.bfloat16) and bucket.dtype != dtype


def _cut_out(layout: Layout, weight: ParamInfo, read: Read, device: torch.device) -> Tensor:
    """Read the flat part of `weight` that this rank would have masters for, in fp32."""
    start, stop = weight.overlap(layout.span(layout.buckets[weight.bucket], "master"))
    part = torch.empty(stop - start, dtype=torch.float32, device=device)
    split.read_span(part, start - weight.offset, weight.shape, weight.split, layout.mesh.place, read)
    return part


def _narrowed(values: Tensor) -> Tensor:
    values = values.to(HOST)
    for dtype in (torch.bfloat16, torch.float16):
        narrow = values.to(dtype)
        if torch.equal(narrow.float(), values):
            return narrow
    return values


def on_disk(values: Tensor) -> Tensor:
    """Put the same values in a temporary file, which takes memory only when they are read."""
    elements = values.detach().cpu().contiguous().view(-1)
    try:
        with tempfile.NamedTemporaryFile(prefix="fmpt-") as file:
            file.write(elements.view(torch.uint8).numpy().data)
            file.flush()
            mapped = torch.from_file(file.name, shared=False, size=len(elements), dtype=values.dtype, device=HOST)
    except OSError as error:
        raise ConfigError(
            f"The exact values of the frozen weights do not fit in {tempfile.gettempdir()}: {error}. Set TMPDIR to a "
            "folder on a disk with room for them."
        ) from error
    return mapped.view(values.shape)


def of_whole(layout: Layout, weight: ParamInfo, values: Tensor) -> Original:
    """Make the original of a weight from its whole `values`, without the other ranks."""
    bucket = layout.buckets[weight.bucket]
    rounded = values.to(bucket.dtype)
    if bucket.codec is not None:
        rounded = bucket.codec.round_trip(values.to(layout.device))
    both = Fingerprints(fingerprints.of_whole(values), fingerprints.of_whole(rounded))
    part = _cut_out(layout, weight, values.__getitem__, HOST)
    if both.exact == both.rounded or not len(part) or not _may_round(bucket, values.dtype):
        return Original(both)
    return Original(both, on_disk(part))


class FrozenWeights:
    """A state's frozen weights, exact. What needs other ranks needs them only if the layout is spread."""

    def __init__(self, params: Flat, originals: Mapping[str, Original]) -> None:
        self.params = params
        self.layout = params.layout
        self._originals = originals
        self._looked_at: dict[str, Fingerprints] = {}

    @property
    def weights(self) -> tuple[ParamInfo, ...]:
        """All frozen weights, by index."""
        return self.layout.weights[len(self.layout.trained) :]

    @property
    def _group(self) -> Group:
        return self.layout.mesh.world if self.layout.is_spread else ALONE

    def fingerprints(self, weights: Iterable[ParamInfo] | None = None) -> dict[str, Fingerprints]:
        """Give the fingerprints of some frozen `weights`, or of all. Collective."""
        wanted = self.weights if weights is None else tuple(weights)
        new = [weight for weight in wanted if weight.name not in self._looked_at]
        if new:
            self._look_at(new)
        return {weight.name: self._looked_at[weight.name] for weight in wanted}

    def _look_at(self, weights: list[ParamInfo]) -> None:
        terms = {}
        with Vote(self._group, _CALL):
            for weight in weights:
                part = fingerprints.own_part(self.params, weight)
                terms[weight.name] = fingerprints.term_of(self.layout, weight, part)
        for name, rounded in fingerprints.totals(self.layout, terms).items():
            self._looked_at[name] = Fingerprints(rounded, rounded)
            if name in self._originals and self._originals[name].fingerprints.rounded == rounded:
                self._looked_at[name] = self._originals[name].fingerprints

    def original(self, name: str) -> Original | None:
        """Give a weight's original, if it has one that still counts. Its fingerprints must have been asked for."""
        original = self._originals.get(name)
        if original is not None and original.fingerprints == self._looked_at[name]:
            return original
        return None

    def own_part(self, weight: ParamInfo) -> Tensor | None:
        """Give the flat part that this rank would have masters for, or None if its compute weights are exact."""
        original = self.original(weight.name)
        if original is None:
            return None
        if original.file is not None:
            return _cut_out(self.layout, weight, original.file, HOST)
        return original.part

    def dtype(self, weight: ParamInfo) -> torch.dtype | None:
        """Give a dtype that holds `own_part` exactly, or None where that is None."""
        original = self.original(weight.name)
        if original is not None and original.file is not None:
            return original.file(tuple(slice(0, 1) for _ in weight.shape)).dtype
        if original is not None and original.part is not None:
            return original.part.dtype
        return None

    def full_tensors(self, bucket: Bucket) -> Iterator[tuple[ParamInfo, Tensor]]:
        """Yield the whole weights of one frozen bucket, which may be views. Collective."""
        self.fingerprints(weight for weight in bucket.weights if weight.name in self._originals)
        if not any(map(self.original, bucket.names)):
            return self.params.full_tensors(bucket)
        if not self.layout.is_spread:
            return ((weight, self._exact_part(weight).view(weight.shape)) for weight in bucket.weights)
        span = self.layout.span(bucket, "master")
        with Vote(self._group, _CALL):
            values = torch.zeros(span.stop - span.start, dtype=torch.float32, device=HOST)
            for weight in bucket.weights:
                start, stop = weight.overlap(span)
                values[start - span.start : stop - span.start] = self._exact_part(weight)
        return flat.full_tensors(self.layout, "master", bucket, values)

    def _exact_part(self, weight: ParamInfo) -> Tensor:
        part = self.own_part(weight)
        if part is None:
            return fingerprints.own_part(self.params, weight)
        return part
