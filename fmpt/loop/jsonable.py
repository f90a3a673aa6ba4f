"""The state of a loader or a generator as JSON, so that a checkpoint holds no pickle."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


def encode(value: Any) -> Any:
    """A scalar as it is, and all else as a list that starts with its kind. Raises `TypeError` for other kinds."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return ["dict", *([encode(key), encode(member)] for key, member in value.items())]
    if type(value) in _SEQUENCES.values():
        return [type(value).__name__, *map(encode, value)]
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, Tensor):
        return ["tensor", encode(value.numpy(force=True))]
    if isinstance(value, np.generic):
        return encode(value.item())
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return ["array", value.dtype.str, list(value.shape), encode(value.tobytes())]
    raise TypeError(f"it holds a {type(value).__name__}, which only a pickle could store")


def decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, *parts = value
    if kind == "dict":
        return {decode(key): decode(member) for key, member in parts}
    if kind == "bytes":
        return base64.b64decode(parts[0])
    if kind == "tensor":
        return torch.from_numpy(decode(parts[0]))
    if kind == "array":
        dtype, shape, data = parts
        return np.frombuffer(decode(data), dtype).reshape(shape).copy()
    return _SEQUENCES[kind](map(decode, parts))
