"""One state's weights as the model sees them in one call: new parameters that no write can pass through."""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fmpt._compat import (
    accumulation_hooks,
    as_plain_tensors,
    copy_on_write,
    has_gradient_hooks,
    has_storage,
    new_parameter,
    storage_address,
    strided_offset,
    use_count,
    version,
)
from fmpt.errors import ModelError
from fmpt.model.addressed import Addressed
from fmpt.model.collector import Collector, called_backward
from fmpt.model.guards import mark_stale, nodes_behind
from fmpt.ops.stored import Encoded, Stored
from fmpt.runtime.lazy.seals import INTEGERS
from fmpt.runtime.lazy.source import Resident, Source, changed_in_place
from fmpt.runtime.lazy.tensor import LazyTensor
from fmpt.sharding.collectives.expected import Collectives
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import Bucket, ParamInfo

_MAKE: dict[type, Any] = {Tensor: new_parameter, LazyTensor: LazyTensor.as_parameter}


def bind(binding: "Binding", values: Sequence[Tensor] | None) -> list[Tensor]:
    """Make a parameter over each weight's `values`, by default the state's own. The `bind` hooks wrap this."""
    if values is None:
        buckets = binding.params.stored
        views = []
        for bucket in binding.layout.buckets:
            views += binding.views(bucket, buckets[bucket.index])
        values = views
    return binding.parameters(values)


class Binding:
    """The parameters of one state in one call.

    `number` is 0 for the state being stepped. States among the arguments follow, and are frozen.
    """

    def __init__(self, params: Flat, number: int, collectives: Collectives, addressed: Addressed) -> None:
        self.params = params
        self.layout = params.layout
        self.number = number
        self.collectives = collectives
        self.weights: Sequence[Tensor] = ()  # as the model sees them
        self._leaves: list[Tensor] = []
        self.collector = Collector(self.layout, self._leaves)
        self._sources: dict[int, Tensor] = {}  # the full buckets that leaves are copies of
        self._copies: list[Tensor] = []
        self._viewed: list[ParamInfo] = []  # the weights that have memory, and their leaves and addresses
        self._viewing: list[Tensor] = []
        self._addresses: list[int] = []
        self._addressed = addressed
        self._residents: list[tuple[ParamInfo, Resident]] = []

    def views(self, bucket: Bucket, full: Stored) -> list[Tensor]:
        """Give the bucket's weights, in a copy of `full` that costs nothing unless it is written."""
        if bucket.is_spread or isinstance(full, Encoded):
            return self.lazy(bucket, functools.partial(bucket.read, full))
        copy = copy_on_write(full)
        self._copies.append(copy)
        start = copy.storage_offset()
        view = copy.as_strided
        views = [view(weight.local_shape, weight.strides, start + weight.offset) for weight in bucket.weights]
        if bucket.has_experts or bucket.index in self._addressed.buckets:
            return self._never_copied(bucket, views)
        self._sources[bucket.index] = full
        self._viewed += bucket.weights
        return views

    def _never_copied(self, bucket: Bucket, views: list[Tensor]) -> list[Tensor]:
        found: list[Tensor] = []
        for weight, form, view in zip(bucket.weights, bucket.blanks, views, strict=True):
            resident = Resident(view, weight.name)
            self._residents.append((weight, resident))
            found.append(LazyTensor(form, self.layout.device, resident))
        return found

    def lazy(self, bucket: Bucket, fetch: Callable[..., Tensor]) -> list[Tensor]:
        """Give the bucket's weights without memory. Whenever one is read, `fetch` gives it, or its experts' ranks."""
        if bucket.is_spread:
            assert self.collectives.dispatcher is not None
            fetch = functools.partial(self.collectives.dispatcher.fetch, self.number)
        found: list[Tensor] = []
        for weight, form in zip(bucket.weights, bucket.blanks, strict=True):
            source = Source(functools.partial(fetch, weight), weight.name)
            found.append(LazyTensor(form, self.layout.device, source))
        return found

    def gathered(self, buckets: Iterable[Bucket]) -> dict[int, list[Tensor]]:
        """Give, by bucket, weights that are all-gathered: vectors once for the call, and others on each read."""
        gatherer = self.collectives.gatherer
        found = {}
        vectors = gatherer.vectors(self.number)
        for bucket in buckets:
            if bucket.index in vectors:
                found[bucket.index] = self.views(bucket, vectors[bucket.index])
            else:
                found[bucket.index] = self.lazy(bucket, functools.partial(gatherer.fetch, self.number))
        return found

    def is_within_reach(self, weight: ParamInfo) -> bool:
        """Tell whether this rank holds the weight or a shard of it, or can gather it in this call."""
        if self.layout.on_this_stage(self.layout.buckets[weight.bucket]):
            return True
        return self.collectives.gatherer.across_stages or self.collectives.lockstep is not None

    def parameters(self, values: Sequence[Tensor]) -> list[Tensor]:
        """Make one leaf for each weight, whose gradients go to the collector."""
        trained = len(self.layout.trained) if self.number == 0 else 0
        for index, value in enumerate(values):
            make = _MAKE.get(type(value), nn.Parameter)
            self._leaves.append(make(value, index < trained))
        if trained:
            self.collector.add_hooks()
        self._viewing = [self._leaves[weight.index] for weight in self._viewed]
        self._addresses = list(map(storage_address, self._viewing))
        return list(self._leaves)

    def leaf(self, weight: ParamInfo) -> Tensor:
        """Give the parameter over this rank's values of a weight."""
        return self._leaves[weight.index]

    def parts_of(self, weight: ParamInfo) -> set[Tensor]:
        """Give a weight as the model sees it, and the leaf behind that. They are one unless the weight is split."""
        return {self._leaves[weight.index], self.weights[weight.index]}

    def refuse_changes(self) -> None:
        """Refuse, before a backward, what the model or the loss has openly done to the weights."""
        for weight, leaf in zip(self._viewed, self._viewing, strict=True):
            if leaf.grad is not None:
                raise called_backward()
            if version(leaf):
                raise changed_in_place(weight.name)

    def refuse_accumulation_hooks(self) -> None:
        """Refuse post-accumulate hooks other than the collector's.

        They would see one rank's gradient of one microbatch, times the loss scale, or none at all.
        """
        for weight in self.layout.trained:
            own_hooks = 1 if weight.index in self.collector.hooked else 0
            for tensor in self.parts_of(weight):
                if accumulation_hooks(tensor) > own_hooks:
                    raise ModelError(
                        f"The call put a post-accumulate hook on {weight.name}, but a step keeps no .grad for it to "
                        "read. Use register_hook, or the adjust hook of a transform."
                    )

    def copied(self) -> Mapping[ParamInfo, Any]:
        """Give a flag for each weight that has left its copy-on-write memory: whether its values have changed too.

        A write through `.data` or a `_foreach` operator shows only so. So does a kernel that just asks for an address.
        """
        flags = {}
        for weight, resident in self._residents:
            leaf: Any = self._leaves[weight.index]
            if leaf.source is not resident or resident.has_moved():
                flags[weight] = _differ(leaf.values(), resident.original)
        if self.layout.fetches:
            flags |= dict.fromkeys(self._written_where_fetched(), True)
        addresses = list(map(storage_address, self._viewing))
        if addresses == self._addresses:
            return flags
        for weight, leaf, old, new in zip(self._viewed, self._viewing, self._addresses, addresses, strict=True):
            if old != new:
                flags[weight] = _differ(leaf.detach(), weight.within(self._sources[weight.bucket]))
        return flags

    def _written_where_fetched(self) -> list[ParamInfo]:
        """A view in another dtype is of what one fetch gave, and only the weight's version shows a write to it."""
        with as_plain_tensors():
            versions = map(version, self.weights)
            written = []
            for weight, seen in itertools.compress(zip(self.layout.weights, self.weights, strict=True), versions):
                if isinstance(seen, LazyTensor) and not seen.source.is_resident:
                    written.append(weight)
            return written

    def has_lazy_weights(self) -> bool:
        """Tell whether the model sees any weight as a `LazyTensor`."""
        return self.layout.fetches or bool(self._residents)

    def is_weight(self, tensor: Tensor) -> bool:
        """Tell whether `tensor` is a view of one of the weights that have memory."""
        if not has_storage(tensor):
            return False
        return any(tensor.untyped_storage() is copy.untyped_storage() for copy in self._copies)

    def hooked_by_the_model(self) -> set[str]:
        """Name the weights on which the model or the loss has put gradient hooks."""
        with as_plain_tensors():
            hooked = itertools.compress(self.layout.weights, map(has_gradient_hooks, self._leaves))
            return {weight.name for weight in hooked}

    def release(self, model: Hashable) -> None:
        """Let go of the parameters after a call.

        Those that something still holds become stale, and later calls on `model` resolve them by name.
        """
        outliving = list(map(weakref.ref, self._viewing))
        self.collector.close()
        for _, resident in self._residents:
            resident.end()
        self._residents = []
        self._leaves = []
        self._viewing = []
        self._copies = []
        self._sources = {}
        self.weights = []
        for weight, reference in zip(self._viewed, outliving, strict=False):
            leaf = reference()
            if leaf is None:
                continue
            if use_count(leaf) > 1:  # by a loss's graph, for whose sake a donating update would copy the bucket
                leaf.data = leaf.new_empty(0)
            mark_stale(leaf, (model, self.number, weight.name))


def _differ(now: Tensor, before: Tensor) -> Any:
    if (now.shape, now.dtype, now.device) != (before.shape, before.dtype, before.device):
        return True
    bits = INTEGERS[now.itemsize]  # so that NaN equals itself
    return (now.view(bits) != before.view(bits)).any()


def refuse_absolute_offsets(loss: Tensor, binding: Binding) -> None:
    """Refuse `as_strided` at an offset before a weight's own.

    A weight does not start its storage, as it does in plain PyTorch. What lies before it is another weight.
    """
    names = {id(tensor): weight.name for tensor, weight in zip(binding.weights, binding.layout.weights, strict=True)}
    for node in nodes_behind(loss):
        offset = strided_offset(node)
        if offset is None:
            continue
        source: Any = getattr(node.next_functions[0][0], "variable", None)
        if id(source) in names and offset < source.storage_offset():
            raise ModelError(
                f"The model calls as_strided on {names[id(source)]} with storage_offset={offset}, but weights share "
                "their storage here. Add weight.storage_offset() to it, or take the view of weight.clone()."
            )
