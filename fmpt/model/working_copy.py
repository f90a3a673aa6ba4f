"""A copy of the model that holds no weights, and that `torch.func.functional_call` turns into a function of them.

Copies are kept only because making one is slow. Each is put back as it was after every call, and serves one at a time.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import optree
import torch
from torch import Tensor, nn

from fmpt._compat import own_buffers, own_parameters
from fmpt.errors import ModelError
from fmpt.model.attributes import Attributes, Edits
from fmpt.model.copying import copy_model
from fmpt.model.huggingface import adapters
from fmpt.model.index import ModelIndex, ParamRef
from fmpt.model.runnable import Prepare, Runnable
from fmpt.model.snapshots import Watch
from fmpt.model.template import Template
from fmpt.runtime import rng
from fmpt.runtime.lazy.source import Source, changed_in_place
from fmpt.runtime.lazy.tensor import LazyTensor
from fmpt.runtime.scopes import Scope
from fmpt.sharding.layout.layout import Layout


def prepare(model: Any, layout: Layout) -> Any:
    """Change the modules that would write to their weights or move them. The `prepare` hooks wrap this."""
    modules = ModelIndex(model).modules.values()
    adapters.adapt_weights_without_writing(modules)
    for module in modules:
        if isinstance(module, nn.RNNBase):  # on a GPU this method would move the weights out of their buckets
            vars(module)["flatten_parameters"] = _do_nothing
    return model


def _do_nothing() -> None:
    pass


class _Root(nn.Module):
    """Has each module with weights or buffers as a child, so that `functional_call` can run any function with them."""

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


class WorkingCopy(Runnable):
    """A copy of the template, as the `prepare` hooks have changed it."""

    def __init__(self, template: Template, layout: Layout, prepare: Prepare) -> None:
        super().__init__()
        self._layout = layout
        self._weights = [template.index.weights[weight.name] for weight in layout.weights]
        self._tagged = []  # the weights that have attributes of their own, and those attributes
        for at, blank in enumerate(self._weights):
            if vars(blank):
                self._tagged.append((at, vars(blank)))
        placeholders = _placeholders(template, layout)
        self._unprepared, memo = copy_model(template.index, placeholders, layout.device)
        self.index = ModelIndex(prepare(self._unprepared.model, layout))
        buffers = [template.index.buffers[name] for name in template.buffer_names]
        self._placeholders = [placeholders[id(blank)] for blank in self._weights + buffers]
        self._buffer_names = list(template.buffer_names)
        self._device = layout.device
        self._root = _Root()
        self._refs: dict[str, tuple[dict, str, int]] = {}  # by path from the root: a dict, a key, and which tensor
        self._buffer_refs: dict[str, ParamRef] = {}
        self._find_the_refs()
        self._replaced: int | None = None  # a weight that the last call took out of its module
        self._attributes = Attributes(template.index.model, memo, set(map(id, self._placeholders)))
        added = list(_added_by_prepare(self.index, self._unprepared))
        self._added = Watch(added) if added else None
        self._modules = [vars(module) for module in self.index.modules.values()]
        self._bound: list[Tensor] = []

    def bind(self, weights: Sequence[Tensor], buffers: Mapping[str, Tensor], edits: Edits) -> Any:
        """Take `weights`, copies of `buffers`, and the attributes that `edits` describe. Gives the model."""
        for at, tags in self._tagged:
            vars(weights[at]).update(tags)
        own_copies = [buffers[name].clone() for name in self._buffer_names]
        self._bound = [*weights, *own_copies]
        self._attributes.begin(edits, self._by_placeholder)
        model = self.index.model
        if self.index.loose:
            tensors = self._by_placeholder()
            model = optree.tree_map(lambda leaf: tensors.get(id(leaf), leaf), model, namespace="fmpt")
        return model

    def call(self, function: Callable[[], None]) -> None:
        """Run `function` inside `functional_call`."""
        by_path = {path: self._bound[at] for path, (_, _, at) in self._refs.items()}
        torch.func.functional_call(self._root, by_path, (self._run, function), tie_weights=False)

    def module(self, name: str) -> nn.Module:
        """Find a module by its name in the user's model."""
        if name in self.index.modules:
            return self.index.modules[name]
        return self._unprepared.modules[name]

    @contextlib.contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        """Put every module in eval mode, for the length of the scope."""
        modes = [attributes["training"] for attributes in self._modules]
        for attributes in self._modules:
            attributes["training"] = False
        yield
        for attributes, mode in zip(self._modules, modes, strict=True):
            attributes["training"] = mode

    def random_numbers(self) -> Scope:
        """Give a scope in which the call may seed the process's generators, which are put back afterwards."""
        return rng.borrowed(self._device)

    def buffers(self) -> dict[str, Any]:
        """Give the buffers as they are now, during a call. The model may have replaced some."""
        found: dict[str, Any] = dict(zip(self._buffer_names, self._bound[len(self._weights) :], strict=True))
        for name, ref in self._buffer_refs.items():
            found[name] = own_buffers(ref.module).get(ref.key)
        return found

    def edits(self, old: Edits, is_weight: Callable[[Tensor], bool]) -> Edits:
        """Give the attributes that the model has changed in a call, for the new state."""
        if self._replaced is not None:
            raise changed_in_place(self._layout.weights[self._replaced].name)
        if self._added is not None and self._added.changed():
            raise ModelError(
                "A module that a prepare hook added has changed an attribute or a buffer of its own, which no "
                "state holds. Add the module to the model before step.init, or keep such values in state.extras."
            )
        return self._attributes.edits(old, self._by_placeholder, is_weight)

    def restore(self) -> bool:
        """Undo the call. Gives whether this copy is fit for another."""
        self._bound = []
        if not self._attributes.restore():
            return False
        return self._added is None or not self._added.changed()

    def _run(self, function: Callable[[], None]) -> None:
        self._replaced = None
        try:
            function()
        finally:
            for owner, key, at in self._refs.values():
                if owner.get(key) is not self._bound[at]:
                    owner[key] = self._bound[at]  # so that `functional_call` finds the key, which may be gone
                    if at < len(self._weights):
                        self._replaced = at

    def _by_placeholder(self) -> dict[int, Tensor]:
        return dict(zip(map(id, self._placeholders), self._bound, strict=True))

    def _find_the_refs(self) -> None:
        places = {id(placeholder): at for at, placeholder in enumerate(self._placeholders)}
        children: dict[nn.Module, str] = {}
        for ref in [*self.index.weight_refs(), *self.index.buffer_refs()]:
            if id(ref.tensor) not in places:
                _refuse_a_new_weight(ref)
                continue
            at = places[id(ref.tensor)]
            if at < len(self._weights):
                owner = own_parameters(ref.module)
            else:
                owner = own_buffers(ref.module)
                self._buffer_refs[self._buffer_names[at - len(self._weights)]] = ref
            child = children.setdefault(ref.module, f"module{len(children)}")
            self._refs[f"{child}.{ref.key}"] = owner, ref.key, at
        vars(self._root).update({child: module for module, child in children.items()})
        for leaf in self.index.loose.values():
            at = places[id(leaf)]
            owner = own_parameters(self._root)
            owner[f"leaf{at}"] = leaf
            self._refs[f"leaf{at}"] = (owner, f"leaf{at}", at)


def _added_by_prepare(prepared: ModelIndex, before: ModelIndex) -> Iterator[Any]:
    for module in set(prepared.modules.values()) - set(before.modules.values()):
        yield module
        yield own_buffers(module)
        yield from own_buffers(module).values()


def _refuse_a_new_weight(ref: ParamRef) -> None:
    if ref.tensor.requires_grad:
        raise ModelError(
            f"A prepare hook added the weight {ref.name}, which no state holds. Add it to the model before step.init."
        )


def _placeholders(template: Template, layout: Layout) -> dict[int, Tensor]:
    """By the id of the template's own: a tensor of each weight's and buffer's form that cannot be read."""
    placeholders: dict[int, Tensor] = {}
    for weight in layout.weights:
        blank = template.index.weights[weight.name]
        bucket = layout.buckets[weight.bucket]
        unbound = _unbound(weight.name, blank.detach().to(bucket.dtype), layout.device)
        placeholders[id(blank)] = nn.Parameter(unbound, bucket.trainable)
    for name in template.buffer_names:
        blank = template.index.buffers[name]
        placeholders[id(blank)] = _unbound(name, blank, layout.device)
    return placeholders


def _unbound(name: str, like: Tensor, device: torch.device) -> LazyTensor:
    def refuse() -> NoReturn:
        raise ModelError(
            f"{name} was read outside a call, or through a reference that fmpt cannot bind. Reach it through its "
            "module, a list, a tuple or a dict, inside loss_fn or fmpt.apply."
        )

    return LazyTensor(like, device, Source(refuse, name))
