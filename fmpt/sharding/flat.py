"""`Flat`: a few flat buckets that read like a mapping of weights, and know when their memory was donated."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import optree
import torch
from torch import Tensor

from fmpt.errors import StateError, suggestion
from fmpt.ops import pool, rng
from fmpt.sharding.layout import Bucket, Layout, Weight
from fmpt.sharding.tensor import split


@optree.register_pytree_node_class(namespace="fmpt")
class Flat(Mapping[str, Tensor]):
    """This rank's part of each weight, by name: in its own shape, or flat where it is sharded.

    `kind` is "params", or "master" for anything laid out like the masters. The pytree's leaves are the buckets.
    """

    __slots__ = ("_buckets", "_stamps", "kind", "layout")

    def __init__(self, layout: Layout, kind: str, buckets: Iterable[Any]) -> None:
        self.layout, self.kind, self._buckets = layout, kind, tuple(buckets)
        # The count of donations is kept on the storage, so that it reaches every state that shares the memory.
        self._stamps: list[tuple[list[int], int]] = []
        for bucket in self._buckets:
            if isinstance(bucket, Tensor):
                donations = vars(bucket.untyped_storage()).setdefault("fmpt_donations", [0])
                self._stamps.append((donations, donations[0]))

    @property
    def buckets(self) -> tuple[Tensor, ...]:
        self.check()
        return self._buckets

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.layout.weights if self.kind == "params" else self.layout.trained

    def check(self) -> None:
        for donations, stamp in self._stamps:
            if donations[0] != stamp:
                raise StateError(
                    "This state was donated: a step built with donate=True has reused its memory. Use the state that "
                    "the step returned, or build the step with donate=False to keep old states."
                )

    def donate(self) -> None:
        """End the life of every `Flat` that shares the trainable buckets of this one."""
        for donations, stamp in self._stamps[: len(self.layout.trainable)]:
            donations[0] = stamp + 1

    def renewed(self) -> "Flat":
        """The same buckets, with a life that starts now."""
        new = object.__new__(Flat)
        new.layout, new.kind, new._buckets = self.layout, self.kind, self._buckets
        new._stamps = [(donations, donations[0]) for donations, _ in self._stamps]
        return new

    def locate(self, weight: Weight, within: slice | None = None) -> tuple[Tensor, int]:
        """The elements of `weight` that this rank holds, flat, and the index of the first within the weight.

        `within` narrows that to a part of the bucket.
        """
        span = self.layout.span(self.layout.buckets[weight.bucket], self.kind)
        part = within or span
        low, high = (min(max(at, part.start), part.stop) for at in (weight.offset, weight.offset + weight.numel))
        return self._buckets[weight.bucket][low - span.start : high - span.start], max(low - weight.offset, 0)

    def fill(self, weight: Weight, read: Callable[[split.Box], Tensor]) -> None:
        """While building a state: write this rank's part of `weight`, given a reader of the whole weight."""
        split.read_span(*self.locate(weight), weight.shape, weight.split, self.layout.place.cell, read)

    def randn_like(self, key: int | Tensor) -> "Flat":
        """Standard normal values that depend on `key` and on each weight's name, and not on the layout."""
        noise = zeros_like(self)
        for weight in self.weights:
            generator = torch.Generator(self.layout.device).manual_seed(rng.derive(int(key), weight.name))
            if len(noise.locate(weight)[0]):
                noise.fill(weight, torch.randn(weight.shape, generator=generator, device=generator.device).__getitem__)
        return noise

    def wholes(self, bucket: Bucket) -> Iterator[tuple[Weight, Tensor]]:
        """The whole weights of one bucket, which may be views. Collective if they are sharded or split."""
        values, groups, columns = self.buckets[bucket.index], self.layout.groups, self.layout.place.grid[1]
        for group, needed in ((groups.data, self.kind in self.layout.sharded), (groups.tensor, bool(bucket.axes))):
            if needed:
                mine = values.to(self.layout.device)
                values = mine.new_empty(group.size * len(mine))
                group.gather(values, mine)()
        cells = values.view(-1, bucket.size)
        for w in bucket.weights:
            yield w, split.assemble(w.shape, w.split, lambda at, w=w: w.within(cells[at[0] * columns + at[1]]))  # type: ignore[misc]

    def __getitem__(self, name: str) -> Tensor:
        self.check()
        weight = self.layout.named.get(name)
        if weight is None or weight.bucket >= len(self._buckets):
            hint = " It is frozen: read state.params." if weight else suggestion(str(name), self)
            raise KeyError(f"No weight {name!r} here.{hint}")
        part, _ = self.locate(weight)
        return part if self.kind in self.layout.sharded else part.view(weight.local_shape)

    def __iter__(self) -> Iterator[str]:
        return (weight.name for weight in self.weights)

    def __len__(self) -> int:
        return len(self.weights)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Flat({len(self)} weights in {len(self._buckets)} buckets)"

    def __tree_flatten__(self) -> tuple[tuple[Tensor, ...], tuple[Layout, str]]:
        return self.buckets, (self.layout, self.kind)

    @classmethod
    def __tree_unflatten__(cls, static: tuple[Layout, str], buckets: Iterable[Any]) -> "Flat":
        return cls(*static, buckets)


def describe(layout: Layout, kind: str) -> list[tuple[int, torch.dtype, torch.device]]:
    """The size, dtype and device of each bucket of a `Flat`."""
    spans = [(b, layout.span(b, kind)) for b in (layout.buckets if kind == "params" else layout.trainable)]
    if kind == "params":
        return [(span.stop - span.start, bucket.dtype, layout.device) for bucket, span in spans]
    return [(span.stop - span.start, torch.float32, layout.master_device) for _, span in spans]


def zeros(layout: Layout, kind: str) -> Flat:
    return Flat(layout, kind, [pool.zeros(*part) for part in describe(layout, kind)])


def zeros_like(like: Flat) -> Flat:
    return Flat(like.layout, like.kind, [pool.zeros(len(b), b.dtype, b.device) for b in like.buckets])


def master_part(layout: Layout, bucket: Bucket, params: Tensor) -> Tensor:
    """The part of this rank's `params` bucket that its masters stand for."""
    return params[layout.span(bucket, "master")] if is_partial(layout) else params


def is_partial(layout: Layout) -> bool:
    """Whether a rank holds compute weights whose masters are on other ranks."""
    return "master" in layout.sharded and "params" not in layout.sharded


def blank(layout: Layout) -> tuple[Flat, Flat]:
    """Zeroed masters and compute weights, sharing memory where they can. Fill the masters, then call `publish`."""
    params = zeros(layout, "params")
    masters = [
        master_part(layout, bucket, params.buckets[bucket.index])
        if layout.master_is_view(bucket)
        else pool.zeros(size, dtype, device)
        for bucket, (size, dtype, device) in zip(layout.trainable, describe(layout, "master"), strict=True)
    ]
    return Flat(layout, "master", masters), params


def publish(master: Flat, params: Flat) -> None:
    """While building a state: write the masters into the compute weights. Collective at ZeRO levels 1 and 2."""
    layout = master.layout
    for bucket, values, target in zip(layout.trainable, master.buckets, params.buckets, strict=False):
        master_part(layout, bucket, target).copy_(values)
        if is_partial(layout):
            layout.groups.data.gather(target)()
