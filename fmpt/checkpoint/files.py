"""Safetensors files with a checksum for each chunk.

The safetensors package writes only what is all in memory, and reads through a memory map, which cannot be verified
piece by piece. So the container, which is a JSON header and then raw bytes, is streamed here.
"""

import json
import math
import os
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from xxhash import xxh3_64_hexdigest as checksum

from fmpt.errors import CheckpointError
from fmpt.pretrained.files import DTYPE_CODES, DTYPES

CHUNK = 1 << 20
_WIDTH = 16  # of a checksum, in hexadecimal digits


def write(
    path: Path, forms: Mapping[str, tuple[torch.dtype, tuple[int, ...]]], tensors: Iterable[Tensor]
) -> dict[str, Any]:
    """Write `tensors`, whose names, dtypes and shapes are `forms`, through to the disk. Gives the file's record."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    size = 0
    for key, (dtype, shape) in forms.items():
        if dtype not in DTYPE_CODES:
            raise CheckpointError(f"{key} is {dtype}, which safetensors cannot hold. Keep it in a real dtype.")
        start = size
        size += math.prod(shape) * dtype.itemsize
        entries[key] = {"dtype": DTYPE_CODES[dtype], "shape": list(shape), "data_offsets": [start, size]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = struct.pack("<Q", len(text)) + text
    chunks = {}
    with open(path, "xb") as file:
        file.write(header)
        for key, tensor in zip(forms, tensors, strict=True):
            data = _bytes(tensor.detach().cpu().contiguous())
            sums = []
            for start in range(0, len(data), CHUNK):
                chunk = data[start : start + CHUNK]
                sums.append(checksum(chunk))
                file.write(chunk)
            chunks[key] = "".join(sums)
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": len(header) + size, "header": checksum(header), "chunks": chunks}


def checksum_of(tensor: Tensor) -> str:
    """Give the checksum of a contiguous tensor in host memory."""
    return checksum(_bytes(tensor))


def _bytes(tensor: Tensor) -> memoryview:
    if not tensor.numel():
        return memoryview(b"")
    return tensor.view(-1).view(torch.uint8).numpy().data


def damaged(path: Path, what: str) -> CheckpointError:
    """Give the error for a file that is not as it was written."""
    return CheckpointError(f"{path} is damaged: {what}. Restore it from a copy, or load an earlier checkpoint.")


def check_size(path: Path, record: Mapping[str, Any]) -> None:
    """Raise unless the file is there, with the size that its record gives."""
    if not path.is_file():
        raise CheckpointError(
            f"{path} is missing. A checkpoint needs all its files, in one folder that every rank can see. "
            "Copy the whole folder, or load an earlier checkpoint."
        )
    if path.stat().st_size != record["bytes"]:
        raise damaged(path, f"it has {path.stat().st_size} bytes, not {record['bytes']}")


def is_whole(path: Path) -> bool:
    """Tell whether a file was written to its end, as far as its own header shows."""
    try:
        with safe_open(path, framework="pt"):
            return True
    except SafetensorError:
        return False


class Reader:
    """Reads one file, and gives no byte that its checksum has not vouched for."""

    def __init__(self, path: Path, record: Mapping[str, Any]) -> None:
        self.path = path
        self.chunks = record["chunks"]
        with open(path, "rb") as file:
            length = file.read(8)
            text = file.read(min(int.from_bytes(length, "little"), record["bytes"], 100_000_000))
        if checksum(length + text) != record["header"]:
            raise damaged(path, "its header does not match its checksum")
        self.entries = json.loads(text)
        self.header_bytes = len(length + text)

    def dtype(self, key: str) -> torch.dtype:
        """Give the dtype in which a tensor is stored."""
        return DTYPES[self.entries[key]["dtype"]]

    def shape(self, key: str) -> tuple[int, ...]:
        """Give a tensor's shape."""
        return tuple(self.entries[key]["shape"])

    def read(self, key: str, start: int, target: Tensor) -> None:
        """Fill the flat `target` with the tensor's elements from `start` on."""
        dtype = self.dtype(key)
        size = math.prod(self.shape(key))
        per_chunk = CHUNK // dtype.itemsize
        stop = start + len(target)
        offset = self.header_bytes + self.entries[key]["data_offsets"][0]
        with open(self.path, "rb", buffering=0) as file:
            for chunk in range(start // per_chunk, -(-stop // per_chunk)):
                low = chunk * per_chunk
                high = min(low + per_chunk, size)
                wanted = target[max(low, start) - start : high - start]
                direct = len(wanted) == high - low and wanted.dtype == dtype and wanted.is_cpu
                values = wanted if direct else torch.empty(high - low, dtype=dtype, device="cpu")
                data = _bytes(values)
                file.seek(offset + chunk * CHUNK)
                file.readinto(data)
                if checksum(data) != self.chunks[key][chunk * _WIDTH : (chunk + 1) * _WIDTH]:
                    raise damaged(self.path, f"{key} does not match its checksum")
                if not direct:
                    skipped = max(start - low, 0)
                    wanted.copy_(values[skipped : skipped + len(wanted)])
