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
        start, size = size, size + math.prod(shape) * dtype.itemsize
        entries[key] = {"dtype": DTYPE_CODES[dtype], "shape": list(shape), "data_offsets": [start, size]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header, chunks = struct.pack("<Q", len(text)) + text, {}
    with open(path, "xb") as file:
        file.write(header)
        for key, tensor in zip(forms, tensors, strict=True):
            data = _bytes(tensor.detach().cpu().contiguous())
            sums = []
            for start in range(0, len(data), CHUNK):
                sums.append(checksum(data[start : start + CHUNK]))
                file.write(data[start : start + CHUNK])
            chunks[key] = "".join(sums)
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": len(header) + size, "header": checksum(header), "chunks": chunks}


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


def damaged(path: Path, what: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {what}. Restore it from a copy, or load an earlier checkpoint.")


def check_size(path: Path, record: Mapping[str, Any]) -> None:
    if not path.is_file():
        raise CheckpointError(
            f"{path} is missing. A checkpoint needs all its files, in one folder that every rank can see. "
            "Copy the whole folder, or load an earlier checkpoint."
        )
    if path.stat().st_size != record["bytes"]:
        raise damaged(path, f"it has {path.stat().st_size} bytes, not {record['bytes']}")


class Reader:
    """Gives no byte that its checksum has not vouched for."""

    def __init__(self, path: Path, record: Mapping[str, Any]) -> None:
        self.path, self.chunks = path, record["chunks"]
        with open(path, "rb") as file:
            length = file.read(8)
            text = file.read(min(int.from_bytes(length, "little"), record["bytes"], 100_000_000))
        if checksum(length + text) != record["header"]:
            raise damaged(path, "its header does not match its checksum")
        self.entries, self.base = json.loads(text), len(length + text)

    def form(self, key: str) -> tuple[torch.dtype, tuple[int, ...]]:
        return DTYPES[self.entries[key]["dtype"]], tuple(self.entries[key]["shape"])

    def read(self, key: str, start: int, target: Tensor) -> None:
        """Fill the flat `target` with the tensor's elements from `start` on."""
        dtype, shape = self.form(key)
        each, stop = CHUNK // dtype.itemsize, start + len(target)
        with open(self.path, "rb", buffering=0) as file:
            for chunk in range(start // each, -(-stop // each)):
                low, high = chunk * each, min((chunk + 1) * each, math.prod(shape))
                wanted = target[max(low, start) - start : high - start]
                direct = len(wanted) == high - low and wanted.dtype == dtype and wanted.is_cpu
                values = wanted if direct else torch.empty(high - low, dtype=dtype, device="cpu")
                data = _bytes(values)
                file.seek(self.base + self.entries[key]["data_offsets"][0] + chunk * CHUNK)
                file.readinto(data)
                if checksum(data) != self.chunks[key][chunk * _WIDTH :][:_WIDTH]:
                    raise damaged(self.path, f"{key} does not match its checksum")
                if not direct:
                    wanted.copy_(values[max(start - low, 0) :][: len(wanted)])
