"""Reads parts of a model's weights from a safetensors file or a Hugging Face folder."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from fmpt.errors import CheckpointError, listing
from fmpt.integrations import huggingface
from fmpt.model.template import Template
from fmpt.sharding.tensor.split import Box


class Pretrained:
    """The tensors that a path holds, matched to a model's names. Any mismatch is refused before anything is read."""

    def __init__(self, path: str | os.PathLike, template: Template) -> None:
        stored: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for file in _files(Path(path)):
            with _open(file) as tensors:
                stored |= {key: (file, tuple(tensors.get_slice(key).get_shape())) for key in tensors.keys()}  # noqa: SIM118
        index = template.index
        shapes = {name: tuple(tensor.shape) for name, tensor in index.tensors.items()}
        keys = {}  # in the file, by the model's name
        for key in stored:
            names = [name for name in huggingface.possible_names(index.model, key) if name in shapes]
            keys[names[0] if names else key] = key
        ties = {entry.names[0]: entry.names for entry in template.entries} | template.buffer_names
        self.sources: dict[str, tuple[Path, str]] = {}
        for first, tied in ties.items():
            if found := [keys[name] for name in tied if name in keys]:
                self.sources[first] = stored[found[0]][0], found[0]

        unknown = [name for name in keys if name not in shapes]
        problems = {
            "missing": [name for name in ties if name not in self.sources and name not in template.transient],
            "extra": [name for name in unknown if not huggingface.may_be_extra(index.modules.values(), name)],
            "misshapen": [
                f"{name} ({list(stored[key][1])} in the file, {list(shapes[name])} in the model)"
                for name, key in keys.items()
                if shapes.get(name, stored[key][1]) != stored[key][1]
            ],
        }
        if any(problems.values()):
            found_text = " ".join(f"{kind.title()}: {listing(names, 20)}." for kind, names in problems.items() if names)
            raise CheckpointError(
                f"The weights in {path} do not match the model. {found_text} Build the model from the config that "
                "belongs to these weights."
            )

    def readers(self, names: Iterable[str]) -> Iterator[tuple[str, Callable[[Box], Tensor]]]:
        """A reader of boxes for each name that is stored. Files are closed afterwards, which frees their pages."""
        names = [name for name in names if name in self.sources]
        for file in dict.fromkeys(self.sources[name][0] for name in names):
            with _open(file) as tensors:
                for name in (name for name in names if self.sources[name][0] == file):
                    key = self.sources[name][1]
                    yield name, lambda box, t=tensors, key=key: t.get_slice(key)[box] if box else t.get_tensor(key)  # type: ignore[misc]


def _open(file: Path) -> Any:
    try:
        return safe_open(file, framework="pt")
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"{file} cannot be read as safetensors ({error}). If it was cut short, fetch it again. fmpt never "
            "unpickles a file: convert a .bin or .pt file that you trust with safetensors.torch.save_file."
        ) from None


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise CheckpointError(
            f"weights={str(path)!r} does not exist. For a model on the Hugging Face Hub, pass the folder that "
            "huggingface_hub.snapshot_download(name) returns."
        )
    if not path.is_dir():
        return [path]
    single, index = path / "model.safetensors", path / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        try:
            return [
                path / Path(name).name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            ]
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise CheckpointError(f"{index} is not an index of weights ({error!r}). Fetch it again.") from None
    if files := sorted(path.glob("*.safetensors")):
        return files
    raise CheckpointError(f"{path} holds no .safetensors file. Save the model with save_pretrained, which writes them.")
