"""A weightless copy of the user's model, and the list of what it is made of."""

import copy
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import optree
import torch
from torch import Tensor, nn

from fmpt.errors import ModelError
from fmpt.sharding.packing import Entry

# Their kernels want fp32 weights and statistics beside 16-bit activations.
NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.modules.batchnorm._NormBase)


class Parts:
    """The modules, weights and buffers of a module or of a pytree, under their own names."""

    def __init__(self, model: Any) -> None:
        self.model = model
        paths, leaves, _ = optree.tree_flatten_with_path(model, namespace="fmpt")
        found = {".".join(map(str, path)): leaf for path, leaf in zip(paths, leaves, strict=True)}
        self.roots = {name: leaf for name, leaf in found.items() if isinstance(leaf, nn.Module)}
        self.loose = {name: leaf for name, leaf in found.items() if isinstance(leaf, Tensor)}
        self.modules: dict[str, nn.Module] = {
            name: module
            for prefix, root in self.roots.items()
            for name, module in root.named_modules(prefix=prefix, remove_duplicate=False)
        }

    def members(self, kind: str) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
        """(full name, module, own name, tensor) for each of the "_parameters" or "_buffers"."""
        for prefix, module in self.modules.items():
            for key, tensor in getattr(module, kind).items():
                if tensor is not None:
                    yield f"{prefix}.{key}" if prefix else key, module, key, tensor

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        return {**self.loose, **{name: tensor for name, _, _, tensor in self.members("_parameters")}}

    @cached_property
    def buffers(self) -> dict[str, Tensor]:
        return {name: tensor for name, _, _, tensor in self.members("_buffers")}

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {**self.weights, **self.buffers}

    def copy(self, replacements: dict[int, Any], device: torch.device) -> "Parts":
        """A deep copy in which every reference to a tensor, ties and plain lists included, leads to its replacement."""
        memo = dict(replacements)
        for module in self.modules.values():
            for value in vars(module).values():
                if isinstance(value, Tensor) and id(value) not in memo:  # deepcopy refuses weight_norm's product
                    memo[id(value)] = value.detach().to(value.device if value.is_meta else device, copy=True)
        try:
            return Parts(copy.deepcopy(self.model, memo))
        except Exception as error:
            raise ModelError(
                f"fmpt works on a copy of the model, and copy.deepcopy failed: {error}. "
                "Remove the attribute that cannot be copied, or give its owner a __deepcopy__ method."
            ) from error


class Template:
    """Static data of a state. Two templates are equal when their weights have the same names and shapes."""

    def __init__(self, parts: Parts, entries: tuple[Entry, ...]) -> None:
        self.parts, self.entries = parts, entries
        self.buffer_names = _ties(parts.buffers)  # each buffer's first name, and all its names
        self.originals: dict[str, weakref.ref[Tensor]] = {}
        self.shells: dict[Any, list[Any]] = {}

    @classmethod
    def of(cls, model: Any) -> "Template":
        parts = Parts(model)
        _check(parts)
        _check_sharing(parts)
        owners = {name: module for name, module, _, _ in parts.members("_parameters")}
        # A pytree in which nothing asks for gradients is trained whole, as in JAX.
        train_all = not parts.roots and not any(weight.requires_grad for weight in parts.weights.values())
        names = {name: ties for ties in _ties(parts.weights).values() for name in ties}
        entries = []
        blanks: dict[int, Tensor] = {}
        for name, weight in parts.weights.items():
            floating = weight.is_floating_point()
            in_norm = any(isinstance(owners.get(tie), NORMS) for tie in names[name])
            dtype = weight.dtype if not floating else torch.float32 if in_norm else None
            trainable = floating and (weight.requires_grad or train_all)
            lookup = isinstance(owners.get(name), nn.Embedding)
            entries.append(Entry(name, names[name], tuple(weight.shape), trainable, dtype, lookup))
            blank = torch.empty(weight.shape, dtype=torch.float32 if floating else weight.dtype, device="meta")
            blanks[id(weight)] = nn.Parameter(blank, trainable)
            vars(blanks[id(weight)]).update(vars(weight))
        for _, module, _, buffer in parts.members("_buffers"):
            dtype = torch.float32 if isinstance(module, NORMS) and buffer.is_floating_point() else buffer.dtype
            blanks[id(buffer)] = torch.empty(buffer.shape, dtype=dtype, device="meta")
        template = cls(parts.copy(blanks, torch.device("cpu")), tuple(entries))
        template.originals = {name: weakref.ref(weight) for name, weight in parts.weights.items()}
        return template

    def with_trainable(self, chosen: Callable[[str], bool]) -> "Template":
        """The same model, training the floating-point weights for which any name is `chosen`."""
        floating = {name for name, weight in self.parts.weights.items() if weight.is_floating_point()}
        entries = [e._replace(trainable=e.name in floating and any(map(chosen, e.names))) for e in self.entries]
        template = Template(self.parts, tuple(entries))
        template.originals = self.originals
        return template

    @cached_property
    def transient(self) -> set[str]:
        """The buffers that a `state_dict` leaves out."""
        members = self.parts.members("_buffers")
        return {name for name, module, key, _ in members if key in module._non_persistent_buffers_set}

    @cached_property
    def saved_buffers(self) -> dict[str, tuple[str, ...]]:
        """Like `buffer_names`, with only the names that a `state_dict` has."""
        saved = {
            first: tuple(n for n in names if n not in self.transient) for first, names in self.buffer_names.items()
        }
        return {first: names for first, names in saved.items() if names}

    @cached_property
    def text(self) -> str:
        """What must be equal on all ranks besides the layout."""
        buffers = self.parts.buffers.items()
        return "\n".join(f"buffer {name} of shape {list(buffer.shape)}, {buffer.dtype}" for name, buffer in buffers)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Template) and self.entries == other.entries)

    def __hash__(self) -> int:
        return len(self.entries)

    def __reduce__(self) -> tuple:
        return _restore, (self.parts.model, self.entries)


def _restore(model: Any, entries: tuple[Entry, ...]) -> Template:
    return Template(Parts(model), entries)


def _ties(tensors: dict[str, Tensor]) -> dict[str, tuple[str, ...]]:
    names: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), []).append(name)
    return {ties[0]: tuple(ties) for ties in names.values()}


def _check(parts: Parts) -> None:
    if not parts.weights:
        raise ModelError(
            f"The model (a {type(parts.model).__name__}) has no weights, so there is nothing to train. "
            "Pass an nn.Module with parameters, or a pytree of tensors."
        )
    for name, module in parts.modules.items():
        where = name or "The model"
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise ModelError(
                f"{where} has max_norm, which changes its weight in forward. Normalise its output instead."
            )
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise ModelError(f"{where} is wrapped in {type(module).__name__}. Pass the plain model: its .module.")
        if type(module).__name__ == "OptimizedModule":
            raise ModelError(f"{where} went through torch.compile. Pass the plain model, and use compile=True.")
    for name, weight in parts.weights.items():
        if isinstance(weight, nn.UninitializedParameter):
            raise ModelError(f"The weight {name} has no shape yet. Run the model on one batch before step.init.")
        if weight._backward_hooks:
            raise ModelError(
                f"The weight {name} has a gradient hook, which a copy of the model would lose. Get its effect in "
                "forward, as with a parametrization, or in the adjust stage of a transform."
            )
        if type(weight) not in (Tensor, nn.Parameter) or weight.is_complex() or weight.layout != torch.strided:
            raise ModelError(
                f"The weight {name} is a {type(weight).__name__} of {weight.dtype}, {weight.layout}. fmpt holds plain, "
                "dense, real weights: load the model without quantisation or sharding, and keep complex ones as pairs."
            )


def _check_sharing(parts: Parts) -> None:
    """A copy keeps ties between names, but not between different tensors over one memory."""
    weights = {id(w): (name, w) for name, w in parts.weights.items() if w.requires_grad and w.data_ptr()}
    starts = {weight.data_ptr(): name for name, weight in weights.values()}
    others = dict(weights.values())
    for prefix, module in parts.modules.items():
        if not module._forward_pre_hooks:  # which is where weight_norm and spectral_norm remake their attribute
            attributes = {key: x for key, x in vars(module).items() if type(x) is Tensor and not x.is_sparse}
            others |= {f"{prefix}.{key}".lstrip("."): x for key, x in attributes.items()}
    for name, tensor in others.items():
        base = tensor._base if tensor.grad_fn is not None and tensor._base is not None else tensor
        if starts.get(base.data_ptr(), name) != name:
            raise ModelError(
                f"{name} shares its memory with the weight {starts[base.data_ptr()]} but is another tensor. To tie "
                "weights, assign the same Parameter to both. Take any view or transpose of it in forward."
            )
