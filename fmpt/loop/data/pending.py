"""The batches of a rollout that are yet to be trained on, and their form in a checkpoint. Nothing is pickled."""

import collections
import dataclasses
import functools
import sys
import warnings
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmpt.checkpoint import tagged
from fmpt.errors import CheckpointError
from fmpt.pretrained.files import DTYPE_CODES, DTYPES
from fmpt.runtime.batch import Microbatches
from fmpt.runtime.rows.leaves import fields_of
from fmpt.sharding.comm.devices import compute_device


@dataclasses.dataclass(frozen=True, eq=False)
class Pending:
    """One rank's batches."""

    batches: tuple[Any, ...] = ()

    @classmethod
    def of(cls, given: Any) -> "Pending":
        """Take a `Pending`, what its `as_json` gave, or None."""
        if isinstance(given, Pending):
            return given
        if given is None:
            return cls()
        tensors = [_tensor(*parts) for parts in given["tensors"]]
        readers: dict[str, Any] = {
            "tensor": lambda parts: tensors[parts[0]],
            "microbatches": lambda parts: Microbatches(tagged.decode(parts[0], readers)),
            "record": lambda parts: _record(parts[0], parts[1], tagged.decode(parts[2], readers)),
        }
        return cls(tagged.decode(given["batches"], readers))

    def as_json(self) -> Any:
        """Give the batches as JSON, in which a tensor that several have occurs once. None if there are none."""
        if not self.batches:
            return None
        writer = _Writer()
        try:
            return {"batches": tagged.encode(self.batches, writer), "tensors": writer.tensors}
        except TypeError as error:
            warnings.warn(
                f"The rest of the rollout is not saved, since {error}. A run that resumes from here will make a new "
                "one. Use tensors, arrays, numbers and strings, in dicts, lists and tuples.",
                stacklevel=2,
            )
            return None


class _Writer:
    """Writes what `tagged` does not know, and collects the `tensors`."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self._places: dict[Tensor, int] = {}

    def __call__(self, value: Any) -> list[Any] | None:
        kind = type(value)
        if isinstance(value, Tensor):
            return ["tensor", self._place(value)]
        if kind is Microbatches:
            return ["microbatches", tagged.encode(list(value), self)]
        if not _is_a_record(kind):
            return None
        if _class(kind.__module__, kind.__qualname__) is not kind:
            raise TypeError(f"it holds a {kind.__name__}, which is not defined at the top of a module")
        members, _ = fields_of(value)
        return ["record", kind.__module__, kind.__qualname__, tagged.encode(members, self)]

    def _place(self, tensor: Tensor) -> int:
        if tensor.dtype not in DTYPE_CODES or tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"it holds a tensor that is not dense, or is of {tensor.dtype}")
        if tensor not in self._places:
            self._places[tensor] = len(self.tensors)
            values = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
            data = zlib.compress(values.view(torch.uint8).numpy().tobytes(), level=1)
            self.tensors.append([DTYPE_CODES[tensor.dtype], list(tensor.shape), tensor.is_cpu, tagged.encode(data)])
        return self._places[tensor]


def _tensor(code: str, shape: list[int], is_on_the_host: bool, data: Any) -> Tensor:
    values = torch.empty(shape, dtype=DTYPES[code], device="cpu")
    values.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(zlib.decompress(tagged.decode(data)), np.uint8)
    if is_on_the_host:
        return values
    return values.to(compute_device())


def _is_a_record(kind: Any) -> bool:
    """Tell whether this is a dataclass, a named tuple, or a class of dict such as a tokenizer gives."""
    if not isinstance(kind, type):
        return False
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields")
    return issubclass(kind, collections.UserDict) or dataclasses.is_dataclass(kind)


def _class(module: str, name: str) -> Any:
    """Find a class that the program has imported, or give None."""
    return functools.reduce(lambda owner, key: getattr(owner, key, None), name.split("."), sys.modules.get(module))


def _record(module: str, name: str, members: dict[str, Any]) -> Any:
    kind = _class(module, name)
    if not _is_a_record(kind):
        raise CheckpointError(f"The saved rollout has a batch of {module}.{name}. Import that class before fit.")
    if issubclass(kind, tuple):
        return kind(**members)
    if issubclass(kind, collections.UserDict | dict):
        return kind(members)
    record = object.__new__(kind)
    for key, value in members.items():
        object.__setattr__(record, key, value)
    return record
