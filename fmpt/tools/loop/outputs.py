"""The outputs of many batches as one: joined along their rows, across ranks too."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optree
import safetensors.torch
import torch
from torch import Tensor

from fmpt.errors import BatchError, listing
from fmpt.sharding.comm.agree import Agreement
from fmpt.sharding.comm.group import Group

Output = Any  # dicts and tuples, whose leaves are tensors on the CPU or lists of JSON, with a member for each row


def plain(output: Any, path: str = "output") -> Output:
    """What `fn` returned for one batch, in that form."""
    if isinstance(output, Mapping):
        return {str(key): plain(value, f"{path}[{key!r}]") for key, value in output.items() if value is not None}
    if isinstance(output, tuple):
        return tuple(plain(value, f"{path}[{at}]") for at, value in enumerate(output))
    if isinstance(output, np.ndarray) and output.dtype.kind in "biuf":
        output = torch.from_numpy(output.copy())
    if isinstance(output, Tensor) and output.ndim:
        dtype = torch.float32 if output.dtype in (torch.float16, torch.bfloat16) else output.dtype
        return output.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    if isinstance(output, list):
        try:
            return json.loads(json.dumps(output))
        except (TypeError, ValueError):
            pass
    raise BatchError(
        f"fn's {path} is a {type(output).__name__} that predict cannot join along rows. Return tensors with a row for "
        "each example, lists of strings or numbers, or dicts and tuples of those."
    )


def _is_rows(node: Any) -> bool:
    return isinstance(node, list)


def row_counts(output: Output) -> set[int]:
    return set(map(len, optree.tree_leaves(output, is_leaf=_is_rows)))


def shared(world: Group, outputs: list[Output]) -> list[list[Output]]:
    """Every rank's. They travel as JSON and safetensors."""
    if world.size == 1:
        return [outputs]
    tensors: dict[str, Tensor] = {}

    def described(node: Any) -> Any:
        if isinstance(node, dict):
            return {"dict": {key: described(value) for key, value in node.items()}}
        if isinstance(node, tuple):
            return {"tuple": list(map(described, node))}
        if isinstance(node, Tensor):
            tensors[str(len(tensors))] = node
            return {"tensor": str(len(tensors) - 1)}
        return {"list": node}

    with Agreement(world, "fmpt.predict"):
        description, data = described(tuple(outputs)), safetensors.torch.save(tensors)
    everyones = zip(world.share(description), map(safetensors.torch.load, world.share_bytes(data)), strict=True)
    return [list(_rebuilt(*each)) for each in everyones]


def _rebuilt(description: dict[str, Any], tensors: dict[str, Tensor]) -> Any:
    ((kind, content),) = description.items()
    if kind == "dict":
        return {key: _rebuilt(value, tensors) for key, value in content.items()}
    if kind == "tuple":
        return tuple(_rebuilt(value, tensors) for value in content)
    return tensors[content] if kind == "tensor" else content


def joined(outputs: Sequence[Output], pad: float) -> Output:
    forms = {str(optree.tree_structure(output, is_leaf=_is_rows)) for output in outputs}
    if len(forms) > 1:
        raise BatchError(
            f"fn gave outputs of different forms: {listing(sorted(forms), 2)}. Return the same for each batch."
        )
    return optree.tree_map(lambda *parts: _joined_leaf(parts, pad), *outputs, is_leaf=_is_rows)


def _joined_leaf(parts: Sequence[Any], pad: float) -> Any:
    if all(map(_is_rows, parts)):
        return [row for part in parts for row in part]
    if len({getattr(part, "ndim", None) for part in parts}) > 1:
        raise BatchError(
            "fn gave a tensor whose number of dimensions differs between batches. Do not squeeze its rows."
        )
    largest = [max(lengths) for lengths in zip(*(part.shape[1:] for part in parts), strict=True)]
    if all(list(part.shape[1:]) == largest for part in parts):
        return torch.cat(list(parts))
    padded = [part.new_full((len(part), *largest), pad) for part in parts]
    for target, part in zip(padded, parts, strict=True):
        target[tuple(map(slice, part.shape))] = part
    return torch.cat(padded)


def rows_at(output: Output, places: list[int]) -> Output:
    def picked(leaf: Any) -> Any:
        return [leaf[at] for at in places] if _is_rows(leaf) else leaf[places]

    return optree.tree_map(picked, output, is_leaf=_is_rows)
