"""`Flat`: a mapping from names to weights, stored as a few flat buckets. As a pytree, its leaves are the weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import optree
import torch
from torch import Tensor

from fmpt.errors import StateError, suggestion
from fmpt.runtime import pool, rng
from fmpt.runtime.donation import Lease
from fmpt.sharding.layout import Bucket, Layout, Weight
from fmpt.sharding.mesh import DATA, GRID
from fmpt.sharding.tensor import split


@optree.register_pytree_node_class(namespace="fmpt")
class Flat(Mapping[str, Tensor]):
    """This rank's part of each weight, by name: in its own shape, or flat where it is sharded.

    `kind` is "params", or "master" for anything laid out like the masters. What `tree_map` makes holds its leaves as
    they are, whatever they are, until something asks for its buckets.
    """

    __slots__ = ("_buckets", "_leaves", "kind", "layout", "lease")

    def __init__(self, layout: Layout, kind: str, buckets: Iterable[Tensor]) -> None:
        self.layout, self.kind = layout, kind
        self._buckets: tuple[Tensor, ...] | None = tuple(buckets)
        self._leaves: tuple[Any, ...] = ()
        self.lease = Lease(self._buckets)

    @property
    def buckets(self) -> tuple[Tensor, ...]:
        self.lease.check()
        if self._buckets is None:
            self._buckets, self._leaves = _packed(self.layout, self.kind, self._leaves), ()
            self.lease = Lease(self._buckets)
        return self._buckets

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.layout.weights if self.kind == "params" else self.layout.trained

    def map_buckets(self, function: Callable[..., Tensor], *others: "Flat") -> "Flat":
        """`tree_map` for an elementwise function that keeps zeros, without a visit to each weight."""
        return Flat(self.layout, self.kind, map(function, self.buckets, *(other.buckets for other in others)))

    def renewed(self) -> "Flat":
        """The same buckets, with a life that starts now."""
        new = object.__new__(Flat)
        new.layout, new.kind, new._buckets, new._leaves = self.layout, self.kind, self._buckets, self._leaves
        new.lease = self.lease.renewed()
        return new

    def locate(self, weight: Weight, within: slice | None = None) -> tuple[Tensor, int]:
        """The elements of `weight` that this rank holds, flat, and the index of the first within the weight.

        `within` narrows that to a part of the bucket.
        """
        span = self.layout.span(self.layout.buckets[weight.bucket], self.kind)
        start, stop = weight.overlap(within or span)
        buckets = self._buckets or self.buckets
        return buckets[weight.bucket][start - span.start : stop - span.start], max(start - weight.offset, 0)

    def fill(self, weight: Weight, read: Callable[[split.Box], Tensor]) -> None:
        """While building a state: write this rank's part of `weight`, given a reader of the whole weight."""
        split.read_span(*self.locate(weight), weight.shape, weight.split, self.layout.mesh.cell, read)

    def randn_like(self, key: int | Tensor) -> "Flat":
        """Standard normal values that depend on `key` and on each weight's name, and not on the layout."""
        noise = zeros_like(self)
        for weight in self.weights:
            if len(noise.locate(weight)[0]):
                generator = torch.Generator(self.layout.device).manual_seed(rng.derive(int(key), weight.name))
                noise.fill(weight, torch.randn(weight.shape, generator=generator, device=generator.device).__getitem__)
        return noise

    def wholes(self, bucket: Bucket) -> Iterator[tuple[Weight, Tensor]]:
        """The whole weights of one bucket, which may be views. Collective if they are sharded or split."""
        values, mesh = self.buckets[bucket.index], self.layout.mesh
        if self.kind in self.layout.sharded:
            values = mesh.group(DATA).stack(values.to(self.layout.device)).view(-1)
        cells = values.view(1, 1, -1)
        if bucket.axes:
            cells = mesh.group(*GRID).stack(values.to(self.layout.device)).view(*mesh.grid, -1)
        for weight in bucket.weights:
            parts = {cell: weight.within(cells[cell]) for cell in split.owners(weight.split)}
            yield weight, split.assemble(weight.shape, weight.split, parts.__getitem__)

    def __getitem__(self, name: str) -> Tensor:
        self.lease.check()
        weight = self.layout.named.get(name)
        if weight is None:
            raise KeyError(f"No weight {name!r} here.{suggestion(str(name), self)}")
        if weight.index >= len(self):
            raise KeyError(f"No weight {name!r} here. It is frozen: read state.params.")
        return self._leaf(weight)

    def _leaf(self, weight: Weight) -> Any:
        if self._buckets is None:
            return self._leaves[weight.index]
        part, _ = self.locate(weight)
        if self.kind in self.layout.sharded:
            return part
        return part.view(weight.local_shape)

    def __iter__(self) -> Iterator[str]:
        return (weight.name for weight in self.weights)

    def __len__(self) -> int:
        return len(self.weights)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Flat({len(self)} weights)"

    def __tree_flatten__(self) -> tuple[list[Any], tuple[Layout, str], tuple[str, ...]]:
        self.lease.check()
        return list(map(self._leaf, self.weights)), (self.layout, self.kind), tuple(self)

    @classmethod
    def __tree_unflatten__(cls, static: tuple[Layout, str], leaves: Iterable[Any]) -> "Flat":
        new = object.__new__(cls)
        new.layout, new.kind = static
        new._buckets, new._leaves = None, tuple(leaves)
        new.lease = Lease(leaf for leaf in new._leaves if type(leaf) is Tensor and not leaf.is_sparse)
        return new


def is_flat(node: object) -> bool:
    """As `is_leaf`, it keeps optree from visiting each weight."""
    return type(node) is Flat


def _packed(layout: Layout, kind: str, leaves: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """Buckets that hold `leaves`, each in the dtype and on the device of its first."""
    buckets = []
    for bucket, (size, _, _) in zip(layout.buckets, describe(layout, kind), strict=False):
        first = leaves[bucket.weights[0].index]
        if not isinstance(first, Tensor):
            raise _misshapen(bucket.weights[0], first, "a tensor")
        buckets.append(pool.zeros(size, first.dtype, first.device))
    packed = Flat(layout, kind, buckets)
    for weight, leaf in zip(packed.weights, leaves, strict=True):
        slot = packed[weight.name]
        if not isinstance(leaf, Tensor) or (leaf.shape, leaf.dtype) != (slot.shape, slot.dtype):
            raise _misshapen(weight, leaf, f"a {slot.dtype} tensor of shape {list(slot.shape)}")
        if weight.is_padded:  # padding must stay zero, or it would count in norms
            packed.fill(weight, slot.new_ones((), device="cpu").expand(weight.shape).__getitem__)
            leaf = leaf.to(slot.device).masked_fill(slot == 0, 0)
        slot.copy_(leaf.detach())
    return tuple(buckets)


def _misshapen(weight: Weight, leaf: Any, wanted: str) -> StateError:
    found = f"a {type(leaf).__name__}"
    if isinstance(leaf, Tensor):
        found = f"a {leaf.dtype} tensor of shape {list(leaf.shape)}"
    return StateError(
        f"The leaf {weight.name} is no longer {wanted} but {found}. Keep each leaf's form, or call dict() on a tree "
        "of other values."
    )


def describe(layout: Layout, kind: str) -> list[tuple[int, torch.dtype, torch.device]]:
    """The size, dtype and device of each bucket of a `Flat`."""
    if kind == "params":
        return [(layout.size(bucket, kind), bucket.dtype, layout.device) for bucket in layout.buckets]
    return [(layout.size(bucket, kind), torch.float32, layout.master_device) for bucket in layout.trainable]


def zeros(layout: Layout, kind: str) -> Flat:
    return Flat(layout, kind, [pool.zeros(*form) for form in describe(layout, kind)])


def zeros_like(like: Flat) -> Flat:
    return like.map_buckets(lambda bucket: pool.zeros(len(bucket), bucket.dtype, bucket.device))


def master_part(layout: Layout, bucket: Bucket, params: Tensor) -> Tensor:
    """The part of this rank's `params` bucket that its masters stand for."""
    if layout.gathers_new_weights:
        return params[layout.span(bucket, "master")]
    return params


def masters_for(params: Flat, separate: Callable[[Bucket], Tensor]) -> Flat:
    """Masters that are views of `params` where they can be, and else what `separate` gives."""
    layout, masters = params.layout, []
    for bucket, whole in zip(layout.trainable, params.buckets, strict=False):
        if layout.master_is_view(bucket):
            masters.append(master_part(layout, bucket, whole))
        else:
            masters.append(separate(bucket))
    return Flat(layout, "master", masters)


def blank(layout: Layout) -> tuple[Flat, Flat]:
    """Zeroed masters and compute weights, sharing memory where they can. Fill the masters, then call `publish`."""
    params, forms = zeros(layout, "params"), describe(layout, "master")
    return masters_for(params, lambda bucket: pool.zeros(*forms[bucket.index])), params


def publish(master: Flat, params: Flat) -> None:
    """While building a state: write the masters into the compute weights. Collective at ZeRO levels 1 and 2."""
    layout = master.layout
    for bucket, values, target in zip(layout.trainable, master.buckets, params.buckets, strict=False):
        master_part(layout, bucket, target).copy_(values)
        if layout.gathers_new_weights:
            layout.mesh.group(DATA).gather(target)()
