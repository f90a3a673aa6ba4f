"""Turns Python values into JSON and back, so that nothing is ever pickled.

A scalar stays as it is. Any other value becomes a list that starts with a tag, such as `["tuple", 1, 2]`. A caller may
add tags, or give its own meaning to one. What is written here is part of format 1.
"""

import base64
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Writer = Callable[[Any], list[Any] | None]  # gives a tag and what follows it, or None to leave the value to `encode`
Readers = Mapping[str, Callable[[list[Any]], Any]]  # by tag: gives the value from what follows the tag

_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


def encode(value: Any, writer: Writer | None = None) -> Any:
    """Give `value` as JSON, or raise `TypeError`. `writer` is asked first about everything in it but scalars."""
    if type(value) in _SCALARS:
        return value
    if writer is not None:
        written = writer(value)
        if written is not None:
            return written
    if isinstance(value, Mapping):
        pairs = [[encode(key, writer), encode(member, writer)] for key, member in value.items()]
        return ["dict", *pairs]
    if type(value) in _SEQUENCES.values():
        members = [encode(member, writer) for member in value]
        return [type(value).__name__, *members]
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, Tensor):
        return ["tensor", encode(value.numpy(force=True))]
    if isinstance(value, np.generic):
        return encode(value.item())
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return ["array", value.dtype.str, list(value.shape), encode(value.tobytes())]
    raise TypeError(f"it holds a {type(value).__name__}, which only a pickle could store")


def decode(value: Any, readers: Readers | None = None) -> Any:
    """Give back the value that was encoded. `readers` has the tags of the `writer` that was used."""
    if not isinstance(value, list):
        return value
    tag, *parts = value
    if readers is not None and tag in readers:
        return readers[tag](parts)
    if tag == "dict":
        return {decode(key, readers): decode(member, readers) for key, member in parts}
    if tag == "bytes":
        return base64.b64decode(parts[0])
    if tag == "tensor":
        return torch.from_numpy(decode(parts[0]))
    if tag == "array":
        dtype, shape, data = parts
        return np.frombuffer(decode(data), dtype).reshape(shape).copy()
    return _SEQUENCES[tag](decode(member, readers) for member in parts)
