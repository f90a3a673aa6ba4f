"""A weightless copy of the user's model, and the list of what it is made of."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fmpt._compat import NormWithStatistics, is_persistent
from fmpt.model.bitsandbytes import Quantized
from fmpt.model.copying import copy_model, filled, skeleton, translated
from fmpt.model.index import ModelIndex
from fmpt.model.validate import check_model, refuse_gradient_hooks
from fmpt.sharding.layout.bucketing import ParamSpec

# Their kernels want fp32 weights and statistics beside 16-bit activations.
NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, NormWithStatistics)
_KINDS_OF_COPY = 8


class Template:
    """Static data of a state. Two templates are equal when their weights have the same names and shapes."""

    def __init__(self, index: ModelIndex, specs: tuple[ParamSpec, ...], dtypes: Mapping[str, torch.dtype]) -> None:
        self.index = index
        self.specs = specs
        self.dtypes = dtypes  # that the weights had in the model or the file that they came from
        self.buffer_names = _ties(index.buffers)  # each buffer's first name, and all its names
        self._callers: dict[str, weakref.ref[Tensor]] = {}  # the weights of the model that this was made from
        self._idle: dict[Hashable, list[Any]] = {}
        self.live: Any = None  # if calls run on the user's own model, and not on copies of this one

    @classmethod
    def of(cls, model: Any) -> "Template":
        """Check the user's model, and copy it without its weights."""
        index = ModelIndex(model)
        check_model(index)
        refuse_gradient_hooks(index)
        specs = _specs(index)
        copied, memo = copy_model(index, _blanks(index, specs), torch.device("cpu"))
        template = cls(copied, specs, _dtypes(index))
        for name, weight in index.weights.items():
            if isinstance(weight, Quantized):
                continue
            if vars(weight):
                memo[id(weight)].__dict__.update(translated(vars(weight), memo, Tensor.detach))
            if weight.requires_grad or isinstance(weight, nn.Parameter):  # a plain tensor may well be meant as data
                template._callers[name] = weakref.ref(weight)
        return template

    @classmethod
    def of_live_model(cls, live: Any, model: nn.Module) -> "Template":
        """Make the template of an attached model.

        It shares the model's attributes, which need not be ones that can be copied.
        """
        index = ModelIndex(model)
        check_model(index)
        specs = _specs(index)
        copied = ModelIndex(skeleton(model, _blanks(index, specs)))
        template = cls(copied, specs, _dtypes(index))
        template.live = live
        return template

    @classmethod
    def of_blanks(cls, model: Any) -> "Template":
        """Make the template of a model that is made of another template's parts."""
        index = ModelIndex(model)
        return cls(index, _specs(index), _dtypes(index))

    def untied(self, groups: Sequence[Sequence[str]]) -> "Template":
        """Give the same model, in which the names of each group have a tensor to themselves."""
        if not groups:
            return self
        values: dict[str, Tensor] = {}
        for names in groups:
            blank = torch.empty_like(self.index.tensors[names[0]], requires_grad=False)
            values |= dict.fromkeys(names, blank)
        index = filled(self.index.model, values)
        old = {spec.name: spec for spec in self.specs}
        specs = []
        for spec in _specs(index):
            specs.append(spec._replace(trainable=old[spec.name].trainable, quantized=old[spec.name].quantized))
        return self._changed(index, tuple(specs), self.dtypes)

    def with_dtypes(self, dtypes: Mapping[str, torch.dtype]) -> "Template":
        """Give the same model, with other dtypes on record for some weights."""
        return self._changed(self.index, self.specs, {**self.dtypes, **dtypes})

    def with_trainable(self, chosen: Callable[[str], bool]) -> "Template":
        """Give the same model, training the floating-point weights for which any name is `chosen`."""
        specs = []
        for spec in self.specs:
            floating = self.index.weights[spec.name].is_floating_point()
            trainable = floating and any(map(chosen, spec.names))
            specs.append(spec._replace(trainable=trainable))
        return self._changed(self.index, tuple(specs), self.dtypes)

    def _changed(
        self, index: ModelIndex, specs: tuple[ParamSpec, ...], dtypes: Mapping[str, torch.dtype]
    ) -> "Template":
        template = Template(index, specs, dtypes)
        template._callers = self._callers
        template.live = self.live
        return template

    def idle_copies(self, kind: Hashable) -> list[Any]:
        """Give the working copies of one kind that no call is using."""
        if kind not in self._idle and len(self._idle) >= _KINDS_OF_COPY:
            self._idle.pop(next(iter(self._idle)), None)
        return self._idle.setdefault(kind, [])

    @cached_property
    def originals(self) -> dict[str, "weakref.ref[Tensor]"]:
        """The caller's own weights that are trained here, and which therefore are out of date there."""
        trained = {spec.name for spec in self.specs if spec.trainable}
        return {name: reference for name, reference in self._callers.items() if name in trained}

    @cached_property
    def doubles(self) -> list[str]:
        """The names of the weights that came in fp64."""
        return [name for name in self.index.weights if self.dtypes[name] == torch.float64]

    @cached_property
    def transient(self) -> set[str]:
        """The buffers that a `state_dict` leaves out."""
        return {ref.name for ref in self.index.buffer_refs() if not is_persistent(ref.module, ref.key)}

    @cached_property
    def first_names(self) -> dict[str, str]:
        """The name that a state holds a weight or a buffer under, by each of its names."""
        ties = [spec.names for spec in self.specs]
        ties += self.buffer_names.values()
        first_names: dict[str, str] = {}
        for names in ties:
            first_names |= dict.fromkeys(names, names[0])
        return first_names

    @cached_property
    def text(self) -> str:
        """What must be equal on all ranks besides the layout."""
        buffers = self.index.buffers.items()
        return "\n".join(f"buffer {name} of shape {list(buffer.shape)}, {buffer.dtype}" for name, buffer in buffers)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Template) and self.specs == other.specs)

    def __hash__(self) -> int:
        return len(self.specs)

    def __reduce__(self) -> tuple:
        return _restore, (self.index.model, self.specs, self.dtypes)


def _restore(model: Any, specs: tuple[ParamSpec, ...], dtypes: Mapping[str, torch.dtype]) -> Template:
    return Template(ModelIndex(model), specs, dtypes)


def _dtypes(index: ModelIndex) -> dict[str, torch.dtype]:
    return {name: weight.dtype for name, weight in index.weights.items()}


def _specs(index: ModelIndex) -> tuple[ParamSpec, ...]:
    owners = {ref.name: ref.module for ref in index.weight_refs()}
    ties: dict[str, tuple[str, ...]] = {}
    for names in _ties(index.weights).values():
        ties |= dict.fromkeys(names, names)
    # A pytree in which nothing asks for gradients is trained whole, as in JAX.
    train_all = not index.roots and not any(weight.requires_grad for weight in index.weights.values())
    specs = []
    for name, weight in index.weights.items():
        dtype = None
        if not weight.is_floating_point():
            dtype = weight.dtype
        elif any(isinstance(owners.get(tie), NORMS) for tie in ties[name]):
            dtype = torch.float32
        trainable = weight.is_floating_point() and (weight.requires_grad or train_all)
        lookup = isinstance(owners.get(name), nn.Embedding)
        quantized = weight.kind if isinstance(weight, Quantized) else None
        spec = ParamSpec(
            name=name,
            names=ties[name],
            shape=tuple(weight.shape),
            trainable=trainable,
            dtype=dtype,
            lookup=lookup,
            quantized=quantized,
        )
        specs.append(spec)
    return tuple(specs)


def _blanks(index: ModelIndex, specs: tuple[ParamSpec, ...]) -> dict[int, Tensor]:
    """By the id of each weight and buffer, a tensor of its shape on the meta device."""
    blanks: dict[int, Tensor] = {}
    for spec in specs:
        weight = index.weights[spec.name]
        blank = torch.empty(spec.shape, dtype=spec.dtype or torch.float32, device="meta")
        blanks[id(weight)] = nn.Parameter(blank, spec.trainable)
    for ref in index.buffer_refs():
        buffer = ref.tensor
        is_statistic = isinstance(ref.module, NORMS) and buffer.is_floating_point()
        dtype = torch.float32 if is_statistic else buffer.dtype
        blanks[id(buffer)] = torch.empty(buffer.shape, dtype=dtype, device="meta")
    return blanks


def _ties(tensors: dict[str, Tensor]) -> dict[str, tuple[str, ...]]:
    names: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), []).append(name)
    return {ties[0]: tuple(ties) for ties in names.values()}
