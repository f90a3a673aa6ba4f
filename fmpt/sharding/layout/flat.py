"""`Flat`: a mapping from names to weights, stored as a few flat buckets. As a pytree, its leaves are the weights."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import optree
import torch
from torch import Tensor

from fmpt.errors import StateError, suggestion
from fmpt.ops.stored import (
    NOTHING,
    BufferSpec,
    Encoded,
    Stored,
    arrays_of,
    codec_of,
    decoded,
    form_of,
    map_arrays,
    store,
)
from fmpt.runtime import pool, rng
from fmpt.runtime.immutable import Lease
from fmpt.sharding.comm.mesh import EXPERT, GRID, Mesh
from fmpt.sharding.layout import split
from fmpt.sharding.layout.four_bits import FourBits
from fmpt.sharding.layout.layout import Bucket, Layout, ParamInfo


class Flat(Mapping[str, Tensor]):
    """This rank's part of each weight, by name: in its own shape, or flat where it is sharded.

    That of a weight which only other ranks hold is empty.

    `kind` is "params", or "master" for anything laid out like the masters. A bucket may be encoded, and then reads as
    a decoded copy. What `tree_map` makes holds its leaves as they are, until something asks for its buckets.
    """

    __slots__ = ("_leaves", "_stored", "kind", "layout", "lease")

    def __init__(self, layout: Layout, kind: str, stored: Iterable[Stored]) -> None:
        self.layout = layout
        self.kind = kind
        self._stored: tuple[Stored, ...] | None = tuple(stored)
        self._leaves: tuple[Any, ...] = ()
        self.lease = Lease(list(map(_first_array, self._stored)))

    @property
    def stored(self) -> tuple[Any, ...]:
        """Each bucket as it is held."""
        self.lease.check()
        if self._stored is None:
            packed = _packed(self.layout, self.kind, self._leaves)
            self._stored = packed.stored
            self._leaves = ()
            self.lease = packed.lease
        return self._stored

    @property
    def buckets(self) -> tuple[Tensor, ...]:
        """Each bucket's values."""
        return tuple(map(decoded, self.stored))

    @property
    def weights(self) -> tuple[ParamInfo, ...]:
        """The weights that it maps: all of them for "params", and else the trainable ones."""
        return self.layout.weights if self.kind == "params" else self.layout.trained

    def held_weights(self) -> list[ParamInfo]:
        """List the weights, without those that only read as zeros, as a slot does for another optimizer's."""
        stored = self.stored
        return [weight for weight in self.weights if codec_of(stored[weight.bucket]) != NOTHING]

    def map_buckets(self, function: Callable[..., Tensor], *others: "Flat") -> "Flat":
        """Map an elementwise function that keeps zeros, as `tree_map` would, without a visit to each weight."""
        operands = [map(decoded, each.stored) for each in (self, *others)]  # each bucket is decoded when it is reached
        return Flat(self.layout, self.kind, map(function, *operands))

    def map_stored(self, function: Callable[..., Tensor], *others: "Flat") -> "Flat":
        """Map a function that only copies or chooses. Where all are encoded alike, it is given their codes."""
        buckets = []
        operands = [each.stored for each in (self, *others)]
        for alike in zip(*operands, strict=True):
            if len(set(map(codec_of, alike))) == 1:
                buckets.append(map_arrays(function, *alike))
            else:
                buckets.append(function(*map(decoded, alike)))
        return Flat(self.layout, self.kind, buckets)

    def renewed(self) -> "Flat":
        """Give the same buckets, with a life that starts now."""
        new = object.__new__(Flat)
        new.layout = self.layout
        new.kind = self.kind
        new._stored = self._stored
        new._leaves = self._leaves
        new.lease = self.lease.renewed()
        return new

    def held(self, weight: ParamInfo, within: slice | None = None) -> tuple[Any, slice]:
        """Give what this rank stores of `weight`, and which of the flattened weight's elements those are.

        `within` limits that to a part of the bucket.
        """
        span = self.layout.span(self.layout.buckets[weight.bucket], self.kind)
        start, stop = weight.overlap(within or span)
        bucket = (self._stored or self.stored)[weight.bucket]
        first = max(start - weight.offset, 0)
        if start == stop:
            return torch.empty(0, dtype=form_of(bucket).dtype, device=bucket.device), slice(first, first)
        return bucket[start - span.start : stop - span.start], slice(first, first + stop - start)

    def read(self, weight: ParamInfo, within: slice | None = None) -> Tensor:
        """Give the values of what is `held` of `weight`, flat."""
        stored, span = self.held(weight, within)
        return decoded(stored)[: span.stop - span.start]

    @contextlib.contextmanager
    def writing(self, weight: ParamInfo) -> Iterator[tuple[Tensor, int]]:
        """Give flat memory for this rank's part of `weight`, and the index of its first element, to build a state."""
        stored, span = self.held(weight)
        if isinstance(stored, Tensor):
            yield stored, span.start
            return
        values = torch.zeros(span.stop - span.start, dtype=torch.float32, device=stored.device)
        yield values, span.start
        store(stored, values)

    def fill(self, weight: ParamInfo, read: Callable[[split.Box], Tensor]) -> None:
        """Write this rank's part of `weight` while building a state, given a reader of the whole weight."""
        stored, span = self.held(weight)
        cell = self.layout.mesh.place
        codec = codec_of(stored)
        if isinstance(codec, FourBits):
            codec.fill(stored, span, weight.shape, weight.split, cell, read)
            return
        with self.writing(weight) as (values, start):
            split.read_span(values, start, weight.shape, weight.split, cell, read)

    def randn_like(self, key: int | Tensor) -> "Flat":
        """Draw standard normal values that depend on `key` and on each weight's name, and not on the layout."""
        noise = self.map_buckets(torch.zeros_like)
        for weight in self.weights:
            if len(noise.read(weight)):
                generator = torch.Generator(self.layout.device).manual_seed(rng.derive(int(key), weight.name))
                noise.fill(weight, torch.randn(weight.shape, generator=generator, device=generator.device).__getitem__)
        return noise

    def full_tensors(self, bucket: Bucket) -> Iterator[tuple[ParamInfo, Tensor]]:
        """Yield the whole weights of one bucket, which may be views. Collective unless each rank holds them."""
        return full_tensors(self.layout, self.kind, bucket, decoded(self.stored[bucket.index]))

    def __getitem__(self, name: str) -> Tensor:
        self.lease.check()
        weight = self.layout.named.get(name)
        if weight is None:
            raise KeyError(f"No weight {name!r} here.{suggestion(str(name), self)}")
        if weight.index >= len(self):
            raise KeyError(f"No weight {name!r} here. It is frozen: read state.params.")
        return self._leaf(weight)

    def _leaf(self, weight: ParamInfo) -> Any:
        if self._stored is None:
            return self._leaves[weight.index]
        if self.kind in self.layout.sharded or not self.layout.holds(self.layout.buckets[weight.bucket]):
            return self.read(weight)
        return self.read(weight).view(weight.local_shape)

    def __iter__(self) -> Iterator[str]:
        return (weight.name for weight in self.weights)

    def __len__(self) -> int:
        return len(self.weights)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Flat({len(self)} weights)"

    def __tree_flatten__(self) -> tuple[list[Any], "Structure", tuple[str, ...]]:
        self.lease.check()
        structure = Structure(self.layout, self.kind)
        weights = structure.weights
        return list(map(self._leaf, weights)), structure, tuple(weight.name for weight in weights)

    @classmethod
    def __tree_unflatten__(cls, structure: "Structure", leaves: Iterable[Any]) -> "Flat":
        new = object.__new__(cls)
        new.layout = structure.layout
        new.kind = structure.kind
        new._stored = None
        by_index = {weight.index: leaf for weight, leaf in zip(structure.weights, leaves, strict=True)}
        new._leaves = tuple(by_index[index] for index in range(len(by_index)))
        new.lease = Lease(leaf for leaf in new._leaves if type(leaf) is Tensor and not leaf.is_sparse)
        return new


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """A `Flat` as a pytree. The `params` of one model match whatever is trained, if each rank has the same parts."""

    layout: Layout
    kind: str

    @property
    def weights(self) -> tuple[ParamInfo, ...]:
        """The weights, in the order of the leaves."""
        return self.layout.by_name if self.kind == "params" else self.layout.trained

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structure) or self.kind != other.kind:
            return False
        if self.layout is other.layout:
            return True
        if self.kind != "params":
            return self.layout == other.layout
        if self.layout.shapes != other.layout.shapes:
            return False
        if self.layout.cuts != other.layout.cuts:  # optree would only print both layouts
            raise StateError(
                f"The params of two states ({self.layout.settings}; {other.layout.settings}) are cut differently over "
                "the ranks, so their leaves do not match. At ZeRO level 3 that also depends on what is trained. Lay "
                "one out like the other first: step.init(state, trainable=[]) is like a frozen state of that step."
            )
        return True

    def __hash__(self) -> int:
        return hash((self.kind, self.layout.shapes))

    def __repr__(self) -> str:
        return f"{self.kind} of {len(self.weights)} weights ({self.layout.settings})"


optree.register_pytree_node(Flat, Flat.__tree_flatten__, Flat.__tree_unflatten__, namespace="fmpt")


def full_tensors(layout: Layout, kind: str, bucket: Bucket, values: Tensor) -> Iterator[tuple[ParamInfo, Tensor]]:
    """Yield the whole weights of a bucket, of which this rank has the `values` that it holds of `kind`."""
    if layout.is_on_some_ranks(bucket):
        values = _from_its_holder(layout, kind, bucket, values)
    if layout.parts(bucket, kind) > 1:
        values = layout.shards_of(bucket).all_gather(values.to(layout.device)).view(-1)
    if bucket.axes:
        values = values.to(layout.device)
    cells = by_cell(layout.mesh, bucket, values)
    for weight in bucket.weights:
        parts = {cell: weight.within(cells[cell]) for cell in split.owners(weight.split)}
        yield weight, split.assemble(weight.shape, weight.split, parts.__getitem__)


def by_cell(mesh: Mesh, bucket: Bucket, values: Tensor) -> Tensor:
    """All-gather `values` along the axes that cut a bucket's weights. A cell indexes the result."""
    cells = values[None]
    if split.EXPERTS in bucket.axes:
        cells = mesh.of_experts.group(EXPERT).all_gather(values)
    if bucket.axes - {split.EXPERTS}:
        return mesh.group(*GRID).all_gather(cells).view(*mesh.grid, *cells.shape)
    return cells[None, None]


def _from_its_holder(layout: Layout, kind: str, bucket: Bucket, own: Tensor) -> Tensor:
    values = torch.empty(bucket.size // layout.parts(bucket, kind), dtype=own.dtype, device=layout.device)
    if layout.holds(bucket):
        values.copy_(own)
    layout.receive(bucket, values)
    return values


def is_flat(node: object) -> bool:
    """Tell whether `node` is a `Flat`. As `is_leaf`, it keeps optree from visiting each weight."""
    return type(node) is Flat


def storage(tree: Any) -> list[Any]:
    """List the leaves of a pytree, with what each `Flat` stores in the place of its weights."""
    leaves: list[Any] = []
    for node in optree.tree_leaves(tree, is_leaf=is_flat, namespace="fmpt"):
        if is_flat(node):
            for bucket in node.stored:
                leaves += arrays_of(bucket)
        else:
            leaves.append(node)
    return leaves


def zeros(layout: Layout, kind: str, forms: Iterable[BufferSpec]) -> Flat:
    """Make a `Flat` of zeros, with a bucket in each of `forms`."""
    return Flat(layout, kind, [form.make(pool.zeros) for form in forms])


def plain_zeros(layout: Layout, kind: str) -> Flat:
    """Make a `Flat` of zeros in which no bucket is encoded."""
    return zeros(layout, kind, [form._replace(codec=None) for form in layout.forms(kind)])


def _first_array(bucket: Stored) -> Tensor:
    return bucket.codes if isinstance(bucket, Encoded) else bucket


def _packed(layout: Layout, kind: str, leaves: tuple[Any, ...]) -> Flat:
    """Make plain buckets that hold `leaves`, each in the dtype and on the device of its first."""
    forms = []
    buckets = layout.buckets if kind == "params" else layout.trainable
    for bucket in buckets:
        first = leaves[bucket.weights[0].index]
        if not isinstance(first, Tensor):
            raise _misshapen(bucket.weights[0], first, "a tensor")
        forms.append(BufferSpec(layout.size(bucket, kind), first.dtype, first.device))
    packed = zeros(layout, kind, forms)
    for weight, leaf in zip(packed.weights, leaves, strict=True):
        target = packed[weight.name]
        if not isinstance(leaf, Tensor) or (leaf.shape, leaf.dtype) != (target.shape, target.dtype):
            raise _misshapen(weight, leaf, f"a {target.dtype} tensor of shape {list(target.shape)}")
        if weight.is_padded:  # padding must stay zero, or it would count in norms
            packed.fill(weight, target.new_ones((), device="cpu").expand(weight.shape).__getitem__)
            leaf = leaf.to(target.device).masked_fill(target == 0, 0)
        target.copy_(leaf.detach())
    return packed


def _misshapen(weight: ParamInfo, leaf: Any, wanted: str) -> StateError:
    found = f"a {type(leaf).__name__}"
    if isinstance(leaf, Tensor):
        found = f"a {leaf.dtype} tensor of shape {list(leaf.shape)}"
    return StateError(
        f"The leaf {weight.name} is no longer {wanted} but {found}. Keep each leaf's form, or call dict() on a tree "
        "of other values."
    )
