"""A model under a PEFT adapter, beside the base model that it was made from."""

from collections.abc import Callable, Collection, Iterator, Mapping

import torch
from torch import Tensor

from fmpt.errors import ModelError, listing
from fmpt.model.blocks import OUTSIDE, by_block
from fmpt.model.copying import fill_in, filled
from fmpt.model.huggingface import adapters, conversions
from fmpt.model.index import ModelIndex, dotted
from fmpt.model.shallow import shallow_copy
from fmpt.model.template import Template
from fmpt.model.validate import check_sharing
from fmpt.pretrained.rounding import Rounding
from fmpt.runtime import rng
from fmpt.sharding.layout.layout import HOST


class Adapted:
    """An adapted model's template, matched with that of its `base`.

    Names in `base` are those of the folder that it came from. Adapters lengthen some, and add others.
    """

    def __init__(self, template: Template) -> None:
        self.index = template.index
        self.inner = adapters.base_of(self.index.model)
        self.prefix = next(name for name, module in self.index.modules.items() if module is self.inner)
        _, memo = shallow_copy(self.index.model)
        self.base = Template.of_blanks(adapters.take_off(memo[id(self.inner)]))
        ours: dict[tuple[int, str], str] = {}  # by the copy of a module, and the key in it
        for ref in (*self.index.weight_refs(), *self.index.buffer_refs()):
            copy = memo.get(id(ref.module))
            ours.setdefault((id(copy), ref.key), ref.name)
        self.names: dict[str, str] = {}  # by the name in `base`
        for ref in (*self.base.index.weight_refs(), *self.base.index.buffer_refs()):
            self.names[ref.name] = ours[id(ref.module), ref.key]
        self.groups = by_block(self.base.index)
        self.blocks = [block for block in self.groups if block != OUTSIDE]
        self._own_groups = by_block(self.index, [dotted(self.prefix, block) for block in self.blocks])

    def own_names(self, block: str) -> list[str]:
        """List the names of the adapted model's tensors in a block of the base, or `OUTSIDE` them all."""
        if not block:
            return self._own_groups[OUTSIDE]
        return self._own_groups[dotted(self.prefix, block)]

    def started(
        self,
        wanted: Collection[str],
        base_values: Callable[[list[str]], dict[str, Tensor]],
        seed: int,
        rounding: Rounding,
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the `wanted` tensors, as PEFT makes them from the base's. It may copy those, and may change them."""
        waiting = set(wanted)
        touched = [block for block in self.blocks if self._is_touched(block)]
        rounds = [[OUTSIDE, *touched[:1]]]
        rounds += [[block] for block in touched[1:]]
        for parts in rounds:
            names = []
            for part in parts:
                names += self.groups[part]
            index = self._put_on(self._as_held(base_values(names), rounding), parts, seed)
            check_sharing(index)  # which did not show on the meta device
            made = index.tensors
            if OUTSIDE in parts and not adapters.starts_each_layer_alone(self.index.model):
                wanted_here = {name: made[name] for name in made.keys() & waiting}
                self._require_independent(wanted_here, self._as_held(base_values(names), rounding), parts, seed)
            made |= rounding.magnitudes(index)
            for name in self._own_names_in(parts):
                if name not in waiting or name not in made:
                    continue
                if not made[name].is_meta and made[name].shape == self.index.tensors[name].shape:
                    waiting.remove(name)
                    yield name, made[name].detach()
        untouched = [block for block in self.blocks if block not in touched]
        for block in untouched:
            for name, whole in base_values(self.groups[block]).items():
                if self.names[name] in waiting:
                    waiting.remove(self.names[name])
                    yield self.names[name], whole
        if waiting:
            raise _cannot_start(f"it gave no values for {listing(sorted(waiting))}")

    def needed_to_merge(self, block: str) -> list[str]:
        """List the tensors that merging `block` reads. Some methods keep shared ones beside the base model."""
        shared = [name for name in self.own_names(OUTSIDE) if not name.startswith(self.prefix)]
        return [*self.own_names(block), *shared]

    def merged(self, block: str, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Merge the adapter into the base's tensors of one block, or `OUTSIDE`. That uses up the `values` it needs."""
        modules = {each: self.index.modules[dotted(self.prefix, each)] for each in self.blocks}
        others = [module for module in modules.values() if module is not modules.get(block)]
        copied = ModelIndex(shallow_copy(self.index.model, others)[0])
        fill_in(copied, _apart(values))
        path = dotted(self.prefix, block) if block else self.prefix
        try:
            with torch.no_grad():
                module = adapters.merged(copied.modules[path])
        except (NotImplementedError, ValueError, AttributeError) as error:
            raise ModelError(f"PEFT cannot merge this adapter ({error!r}). Export it without merge=True.") from error
        return {dotted(block, name): tensor.detach() for name, tensor in ModelIndex(module).tensors.items()}

    def added(self) -> list[str]:
        """List the tensors that PEFT has added, other than its copies of the base's modules."""
        base = set(self.names.values())
        return [name for name in self.index.tensors if name not in base and adapters.original_of(name) == name]

    def needed_of_the_base(self) -> set[str]:
        """Name the tensors that the adapted model takes from its base's file: all that PEFT has no trained copy of."""
        copied = {adapters.original_of(name) for name in self.index.tensors if adapters.original_of(name) != name}
        stored = self.names.keys() - self.base.transient
        expected = {name for name in stored if not conversions.does_not_expect(self.base.index.model, name)}
        return {self.names[name] for name in expected} - copied

    def adapts_a_tied_weight(self) -> bool:
        """Tell whether a tied weight has an adapter. Merging then gives its names different values."""
        tied = [spec.name for spec in self.base.specs if len(spec.names) > 1]
        return any(dotted(self.prefix, name) not in self.index.weights for name in tied)

    def _as_held(self, values: dict[str, Tensor], rounding: Rounding) -> dict[str, Tensor]:
        return {name: rounding.to_start_from(self.names[name], whole) for name, whole in values.items()}

    def _own_names_in(self, parts: list[str]) -> Iterator[str]:
        for part in parts:
            yield from self.own_names(part)

    def _is_touched(self, block: str) -> bool:
        return set(self.own_names(block)) != {dotted(self.prefix, name) for name in self.groups[block]}

    def _require_independent(
        self, made: dict[str, Tensor], values: dict[str, Tensor], parts: list[str], seed: int
    ) -> None:
        again = self._put_on(values, parts, seed, rest=1).tensors
        for name in self._own_names_in(parts):
            if name in made and not torch.equal(made[name], again[name]):
                raise _cannot_start(f"{name} depends on the weights of other blocks")

    def _put_on(self, values: dict[str, Tensor], parts: list[str], seed: int, rest: int = 0) -> ModelIndex:
        others = []
        if adapters.starts_each_layer_alone(self.index.model):  # else each block would cost as much as all do
            others = [self.base.index.modules[block] for block in self.blocks if block not in parts]
            seed = rng.derive(seed, parts[-1])
        else:  # PEFT would follow a weight to the meta device, so the rest are one number that takes no memory
            constants = {}
            for name, like in self.base.index.tensors.items():
                constants[name] = torch.full((), rest, dtype=like.dtype).expand(like.shape)
            values = constants | values
        base = filled(self.base.index.model, values, others).model
        try:
            with rng.borrowed(HOST) as reseed, HOST:
                reseed(seed)
                return ModelIndex(adapters.put_on(self.index.model, base))
        except (ValueError, TypeError, RuntimeError) as error:
            raise _cannot_start(repr(error)) from error


def _apart(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Merging writes in place, and must not reach another layer through a tie."""
    apart = {}
    seen = set()
    for name, tensor in values.items():
        apart[name] = tensor.clone() if id(tensor) in seen else tensor
        seen.add(id(tensor))
    return apart


def _cannot_start(cause: str) -> ModelError:
    return ModelError(
        f"PEFT could not start this adapter a block at a time: {cause}. Load the base with from_pretrained, add the "
        "adapter, and pass that model without weights=. Only rank 0 needs real weights."
    )
