"""Reads from the arguments of a model's call which positions are padding, and which rows begin alike."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fmpt.model.huggingface import caches
from fmpt.runtime.batch import IGNORED
from fmpt.runtime.rows.host import HostArrays
from fmpt.transforms.unpad.sharing import as_keys, fingerprints

_MIXER = np.int64(0x5851F42D4C957F2D)  # odd, so that multiplying by it loses nothing
_GLANCE = 2  # ids. Rows that have only their first in common save too little.
_INTEGERS = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}

Named = tuple[str, Tensor]


def parameters_of(module: nn.Module) -> tuple[str, ...]:
    """Name the parameters of a module's forward."""
    return _parameters(type(module).forward)[1:]


@functools.lru_cache(1024)
def _parameters(function: Callable) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def is_labels(name: str) -> bool:
    """Tell whether a tensor of this name says what the loss wants of each position."""
    return "label" in name or "target" in name


class Inputs(NamedTuple):
    """The tensors that a call of a model was given, by what they are for. `outer` is the call that has made it."""

    shape: tuple[int, ...] | None  # rows and width
    ids: Tensor | None
    mask: Tensor | None
    others: list[Named]
    objects: list[Any]  # the arguments that are no tensors
    outer: "Inputs | None"

    @classmethod
    def of(cls, module: nn.Module, args: tuple, kwargs: dict, mask_name: str, outer: "Inputs | None") -> "Inputs":
        """Read a call. One that is given embeddings goes by the ids of the call that has made it."""
        named = dict(zip(parameters_of(module), args, strict=False)) | kwargs
        tensors = {name: value for name, value in named.items() if type(value) is Tensor}
        ids = _ids_among(tensors, module)
        embedded = tensors.get("inputs_embeds", tensors.get("hidden_states"))
        shape = None
        if ids is not None:
            shape = tuple(ids.shape)
        elif embedded is not None and embedded.ndim == 3:
            shape = tuple(embedded.shape[:2])
        masks = [tensors[name] for name in _masks_first(tensors, mask_name) if tensors[name].shape == shape]
        mask = next(iter(masks), None)
        if ids is None and outer is not None and outer.shape == shape:
            ids = outer.ids
            mask = outer.mask if mask is None else mask
        if outer is None and ids is not None:
            embedded = None  # whatever it is, it does not follow from the ids
        others = [(name, tensor) for name, tensor in tensors.items() if tensor is not ids and tensor is not embedded]
        return cls(shape, ids, mask, others, [value for name, value in named.items() if name not in tensors], outer)

    @property
    def has_a_past(self) -> bool:
        """Whether a cache holds earlier positions of the rows."""
        return any(map(caches.has_a_past, self.objects))

    def all_others(self) -> list[Named]:
        """List the further tensors of this call and of those around it."""
        if self.outer is None:
            return self.others
        return self.others + self.outer.all_others()


def are_full_and_unlike(ids: Tensor, mask: Tensor | None) -> bool:
    """Tell at a glance that rows have next to nothing to skip: no padding, and other ids among their first few."""
    if ids.shape[1] <= _GLANCE:
        return False
    is_padded = ids[:, -1] == ids[:, -2] if mask is None else ~mask.all(1)
    starts = torch.cat([ids[:, :_GLANCE], is_padded[:, None].to(ids)], 1).tolist()
    return not any(start[-1] for start in starts) and len(set(map(tuple, starts))) == len(starts)


def _ids_among(tensors: dict[str, Tensor], module: nn.Module) -> Tensor | None:
    """A module that has no `input_ids` may take them first, under any name."""
    ids = tensors.get("input_ids")
    if "input_ids" not in parameters_of(module):
        ids = tensors.get("input_ids", next(iter(tensors.values()), None))
    if ids is None or ids.ndim != 2 or ids.dtype not in (torch.int32, torch.int64):
        return None
    return ids


def _masks_first(names: Iterable[str], mask_name: str) -> list[str]:
    """List the names that may be that of the padding's mask, the likeliest first."""
    plain = [name for name in names if name in ("attention_mask", "attn_mask", "mask", "padding_mask", "pad_mask")]
    return [name for name in names if name == mask_name] + plain


class Rows:
    """What a call's inputs say of its positions. Reading them makes the host wait once for a GPU.

    `labels` are those of the batch, which the loss may keep to itself.
    """

    def __init__(self, inputs: Inputs, labels: Sequence[Named]) -> None:
        assert inputs.shape is not None
        self._inputs = inputs
        self._shape = inputs.shape
        others = [*inputs.all_others(), *labels]
        self._integers = {id(tensor): (name, tensor) for name, tensor in others if self._is_by_position(tensor)}
        self._host = HostArrays()
        self._host.announce([inputs.ids, inputs.mask, *(tensor for _, tensor in self._integers.values())])
        self.is_real = self._real()
        self.has_labels = bool(self._labels())
        is_empty = ~self.is_real.any(1, keepdims=True)  # what is pooled from such a row is its padding
        self.is_needed = self.is_real | self._labelled() | is_empty
        self.is_border = np.zeros(self._shape, bool)  # the last padding before a token, whose logits predict that
        self.is_border[:, :-1] = ~self.is_needed[:, :-1] & self.is_real[:, 1:]
        self.foreign = [tensor for _, tensor in inputs.others if tensor.is_floating_point() and tensor.ndim > 2]

    @functools.cached_property
    def has_padding_before_tokens(self) -> bool:
        """Whether any row has padding on the left or inside."""
        return bool((~self.is_real[:, :-1] & self.is_real[:, 1:]).any())

    def keys(self) -> np.ndarray | None:
        """Give a number for each position that stands for all its inputs, or None if no two can be known as equal."""
        inputs = self._inputs
        if inputs.ids is None or self._shape[0] == 1:
            return None
        keys = mixed(self._host.read(inputs.ids).astype(np.int64), self.is_real)
        if not any(name == "position_ids" for name, _ in self._integers.values()):
            keys = mixed(keys, np.arange(self._shape[1]))
        for name, tensor in inputs.all_others():
            if is_labels(name) or tensor is inputs.mask:
                continue
            if tensor.requires_grad:  # each row's gradient is its own
                return None
            if id(tensor) in self._integers:
                for layer in self._host.read(tensor).reshape(-1, *tensor.shape[-2:]):
                    keys = mixed(keys, layer)
            elif tensor.shape[:1] == self._shape[:1] and "mask" not in name:
                keys = mixed(keys, as_keys(fingerprints(tensor))[:, None])
        return keys

    @property
    def has_unplaced_inputs(self) -> bool:
        """Whether the call has values that belong to rows in a way that no shape shows, as patches of images do."""
        for name, tensor in self._inputs.all_others():
            if tensor.is_floating_point() and tensor.ndim > 1 and len(tensor) != self._shape[0] and "mask" not in name:
                return True
        return False

    def _is_by_position(self, tensor: Tensor) -> bool:
        rows, width = self._shape
        return tensor.dtype in _INTEGERS and tensor.shape[-2:] in ((rows, width), (1, width))

    def _real(self) -> np.ndarray:
        """Without a mask, padding is a run of one id at the end of a row, which has no labels."""
        if self._inputs.mask is not None and self._inputs.mask.dtype in _INTEGERS:
            return self._host.read(self._inputs.mask) != 0
        if self._inputs.mask is not None:
            return (self._inputs.mask != 0).cpu().numpy()
        if self._inputs.ids is None or not self._labels():
            return np.ones(self._shape, bool)
        ids = self._host.read(self._inputs.ids)
        matters = (ids != ids[:, -1:]) | self._labelled()
        return np.logical_or.accumulate(matters[:, ::-1], axis=1)[:, ::-1]

    def _labels(self) -> list[np.ndarray]:
        found = []
        for name, tensor in self._integers.values():
            if is_labels(name) and tensor.shape == self._shape:
                found.append(self._host.read(tensor))
        return found

    def _labelled(self) -> np.ndarray:
        """A label is for its own position or for the one before, and nothing says which."""
        labelled = np.zeros(self._shape, bool)
        for labels in self._labels():
            labelled |= labels != IGNORED
            labelled[:, :-1] |= labels[:, 1:] != IGNORED
        return labelled


def mixed(keys: np.ndarray, more: np.ndarray) -> np.ndarray:
    """Give keys that are equal where both `keys` and `more` are."""
    keys = (keys ^ (keys >> 29)) * _MIXER
    return keys + more.astype(np.int64)
