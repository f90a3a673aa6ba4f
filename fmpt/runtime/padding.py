"""The padding of one microbatch: which leaves run along its mask, how long each row is, and what fills the rest."""

import re
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmpt.errors import BatchError, listing
from fmpt.integrations.huggingface import batches as their_names
from fmpt.runtime.batch import IGNORED, leaves, row_count


class Padded:
    """`obstacle` says why its padding cannot be cut. Leaves go by their paths, as `map_leaves` gives them."""

    def __init__(self, batch: Any, mask: str, named: Collection[str], has_a_decoder: bool) -> None:
        self.batch, self.leaves = batch, dict(leaves(batch))
        self.mask_path = _mask_path(self.leaves, mask)
        self.mask = self.leaves[self.mask_path].cpu() != 0
        self.rows, self.width = self.mask.shape
        self.obstacle: str | None = None
        self.along = [self.mask_path]  # the leaves that have a value for each position
        self.lengths = _extents(self.mask)
        self.fills: dict[str, Tensor] = {self.mask_path: self.leaves[self.mask_path].new_zeros(())}
        self._after = torch.arange(self.width) >= self.lengths[:, None]  # each row's padding on the right
        prefix = _name(self.mask_path).rpartition("attention_mask")[0]
        names = {_name(path) for path in self.leaves}
        roles: dict[str, str | None] = {}
        for path, leaf in self.leaves.items():
            if path != self.mask_path and isinstance(leaf, Tensor | np.ndarray):
                roles[path] = their_names.role(_name(path), prefix, names, has_a_decoder)
                if _name(path) in named and roles[path] != "label":
                    roles[path] = "named"
        for path in sorted(roles, key=lambda path: roles[path] != "input"):
            self._place(path, self.leaves[path], roles[path])
        if len(self.along) == 1 and self.obstacle is None:
            self.obstacle = f"no other leaf has the shape of {self.mask_path}"

    @property
    def may_grow(self) -> bool:
        """With padding on the left, a loss may take the last position for the last token."""
        return bool((self.mask[:, :1].all(1) | ~self.mask.any(1)).all())

    def kind(self) -> Hashable:
        """Rows of microbatches of one kind can be put together."""
        forms: list[Any] = [type(self.batch), None if self.may_grow else self.width]
        for path, leaf in self.leaves.items():
            if isinstance(leaf, Tensor) and row_count(leaf) == self.rows:
                forms.append(
                    (path, leaf.dtype, leaf.device, path in self.along, leaf.shape[1 + (path in self.along) :])
                )
            elif row_count(leaf) == self.rows and isinstance(leaf, list | tuple):
                forms.append(path)
            elif row_count(leaf) is not None or re.search(r"\[\d+\]$", path):
                return id(self)  # such as an image's patches or a list of rewards, which cannot be told apart by row
            else:
                forms.append((path, leaf if isinstance(leaf, str | int | float | None) else id(leaf)))
        return tuple(forms)

    def _place(self, path: str, leaf: Any, role: str | None) -> None:
        if role == "apart" or not self.rows:
            return
        if role == "counts padding":
            self.obstacle = f"a model that takes {path} also reads the padding"
        elif (
            isinstance(leaf, Tensor)
            and leaf.shape[:2] == self.mask.shape
            and (role or self.width not in leaf.shape[2:])
        ):
            self._add(path, leaf, role)
        elif role in ("input", "named") or self._may_be_by_position(leaf.shape):
            self.obstacle = f"{path} seems to run along the positions, but is no tensor of the mask's shape"

    def _may_be_by_position(self, shape: tuple[int, ...]) -> bool:
        if len(shape) == 1:
            return shape[0] == self.width != self.rows
        return self.width in shape[1:] or self.width - 1 in shape[1:2]  # the second, as shifted targets are

    def _add(self, path: str, leaf: Tensor, role: str | None) -> None:
        padding = leaf.detach().cpu()[self._after]
        if role == "label" or (role != "input" and not leaf.is_floating_point() and bool((leaf == IGNORED).any())):
            self._add_labels(path, leaf, padding)
        elif role is not None or self._is_padding(padding):
            self.along.append(path)
            if len(padding):
                self.fills[path] = padding[0].to(leaf.device)
        else:
            self.obstacle = f"{path} has the shape of the mask, but holds more than padding where the mask is 0"

    def _is_padding(self, values: Tensor) -> bool:
        """Zeros, or one id in the first leaf beside the mask, which the tokens are taken to be."""
        if not values.any():
            return True
        is_first = len(self.along) == 1 and values.dtype in (torch.int64, torch.int32)
        return is_first and bool((values == values[:1]).all())

    def _add_labels(self, path: str, leaf: Tensor, padding: Tensor) -> None:
        self.along.append(path)
        has_label = (leaf != IGNORED).reshape(self.rows, self.width, -1).any(2)
        self.lengths = self.lengths.maximum(_extents(has_label.cpu()))
        if bool((padding == IGNORED).any()):
            self.fills[path] = leaf.new_full((), IGNORED)


def _extents(marked: Tensor) -> Tensor:
    """For each row, the length that holds all its marks."""
    places = torch.arange(1, marked.shape[1] + 1) * marked
    return torch.nn.functional.pad(places, (1, 0)).amax(1)


def _name(path: str) -> str:
    """The last key, field or index."""
    if path.endswith("]"):
        return path[:-1].rpartition("[")[2].strip("'\"")
    return path.rpartition(".")[2]


def _mask_path(found: dict[str, Any], mask: str) -> str:
    paths = [path for path in found if _name(path) == mask]
    if len(paths) != 1:
        cause = f"it has several: {listing(paths)}" if paths else f"it has only {listing(found)}"
        raise BatchError(
            f"unpad needs one mask called {mask!r} in the batch, to tell padding from tokens, and {cause}. Name "
            "yours with fmpt.unpad(mask=...), or leave unpad out."
        )
    if not isinstance(found[paths[0]], Tensor) or found[paths[0]].ndim != 2:
        raise BatchError(f"unpad needs {paths[0]} to be a tensor of rows x positions, with 0 for padding.")
    if found[paths[0]].is_floating_point() and bool((found[paths[0]] < 0).any()):
        raise BatchError(f"unpad needs {paths[0]} to have 0 for padding and 1 for a token, and it has negative values.")
    return paths[0]
