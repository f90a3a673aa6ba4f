"""The tensors in a safetensors file, or in a folder of them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fmpt.errors import CheckpointError
from fmpt.model.huggingface import folders
from fmpt.sharding.layout.split import Box

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.bool: "BOOL",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}
DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


class SafetensorsFolder:
    """The tensors under `path`. Only the files' headers are read until it is `opened`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.blanks: dict[str, Tensor] = {}  # by key, a meta tensor of the same shape and dtype
        self._files: dict[str, Path] = {}
        for file in _files(path):
            with _open(file) as tensors:
                for key in tensors.keys():  # noqa: SIM118
                    self._add(key, file, tensors.get_slice(key))

    def _add(self, key: str, file: Path, part: Any) -> None:
        if key in self._files:
            raise CheckpointError(f"{self._files[key]} and {file} both hold {key}. Pass the one file that you mean.")
        if part.get_dtype() not in DTYPES:
            raise CheckpointError(f"{key} in {file} is {part.get_dtype()}. Use a copy that is not quantised.")
        self._files[key] = file
        self.blanks[key] = torch.empty(part.get_shape(), dtype=DTYPES[part.get_dtype()], device="meta")

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """Give `read(key, box=())` for a scope. The files are closed afterwards, which frees their pages."""
        with contextlib.ExitStack() as stack:
            handles: dict[Path, Any] = {}

            def read(key: str, box: Box = ()) -> Tensor:
                file = self._files[key]
                if file not in handles:
                    handles[file] = stack.enter_context(_open(file))
                if box:
                    return handles[file].get_slice(key)[box]
                return handles[file].get_tensor(key)

            yield read


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework="pt")
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"{file} cannot be read as safetensors ({error}). If it was cut short, fetch it again. fmpt never "
            "unpickles a file: convert a .bin or .pt file that you trust with safetensors.torch.save_file."
        ) from None


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    for name in folders.WEIGHTS:
        if (path / name).exists():
            return [path / name]
        if shards := folders.listed(path / folders.index_of(name)):
            return [path / shard for shard in shards]
    if files := sorted(path.glob("*.safetensors")):
        return files
    raise CheckpointError(f"{path} holds no .safetensors file. Save the model with save_pretrained, which writes them.")
