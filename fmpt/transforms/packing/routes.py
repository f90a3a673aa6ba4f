"""The two ways to keep documents apart: the model does it in the packed rows, or each document gets its own row."""

from collections.abc import Callable, Mapping
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from fmpt.errors import BatchError
from fmpt.model.huggingface import packed as names
from fmpt.runtime.batch import IGNORED
from fmpt.transforms.packing.arguments import OF_THE_PACKED_LAYOUT, Arguments
from fmpt.transforms.packing.documents import Documents


def refusal(cause: str, remedy: str = "") -> BatchError:
    """Make the error for packed rows whose documents cannot be kept apart."""
    remedies = [remedy, "Give each document a row of its own, or pass a 4-D attention mask, which fmpt trusts."]
    return BatchError(
        f"The rows hold several documents, as their position_ids or offsets show, and fmpt cannot keep those apart: "
        f"{cause}. {' '.join(remedies).strip()}"
    )


def run_packed(forward: Callable[..., Any], arguments: Arguments, documents: Documents) -> Any:
    """Run the rows as they are, but without the cache and the mask that would keep the model from seeing documents."""
    values = arguments.without_a_cache()
    if documents.has_padding:  # each pad becomes a document of its own
        mask = values[names.MASK]
        positions = values[names.POSITIONS]
        values[names.POSITIONS] = positions * (mask != 0).to(positions.device)
    if names.MASK in values:
        values[names.MASK] = None
    return forward(**values)


def run_in_rows(forward: Callable[..., Any], arguments: Arguments, documents: Documents) -> Any:
    """Run each document in a row of its own, padded on the right, and give the results in the packed layout."""
    rows = Rows(documents, arguments.tokens.device)
    values = arguments.without_a_cache()
    for name in OF_THE_PACKED_LAYOUT:
        if name in values:
            del values[name]
    for name, value in arguments.by_token().items():
        values[name] = rows.spread(value, _fill_of(name, arguments))
    if documents.positions is not None:
        values[names.POSITIONS] = rows.spread_positions(values[names.POSITIONS])
    if arguments.takes_a_mask:
        values[names.MASK] = rows.mask(arguments.get(names.MASK))
    return rows.packed(forward(**values))


def _fill_of(name: str, arguments: Arguments) -> int | None:
    """Give what an argument is padded with. None repeats the last value, which is a valid token in any model."""
    if name == arguments.name_of_tokens and arguments.tokens.is_floating_point():
        return None
    if name == "labels":
        return IGNORED
    return 0


class Rows:
    """Moves values between the packed layout and one with a row for each document."""

    def __init__(self, documents: Documents, device: torch.device) -> None:
        self._packed_shape = documents.starts.shape
        real = np.flatnonzero(documents.is_real)
        starts = documents.starts.reshape(-1)[real]
        firsts = np.flatnonzero(starts)
        lengths = np.diff(firsts, append=len(real))
        self._shape = len(lengths), int(lengths.max())
        columns = np.arange(self._shape[1])
        is_real = columns < lengths[:, None]
        sources = real[firsts[:, None] + np.minimum(columns, lengths[:, None] - 1)]
        targets = np.zeros(documents.starts.size, np.int64)
        targets[real] = np.flatnonzero(is_real)
        self._is_real = torch.as_tensor(is_real, device=device)
        self._sources = torch.as_tensor(sources.reshape(-1), device=device)  # for each place in the rows
        self._targets = torch.as_tensor(targets, device=device)  # for each packed place
        self._was_padding = None
        if documents.has_padding:
            self._was_padding = torch.as_tensor(~documents.is_real.reshape(-1), device=device)

    def spread(self, packed: Tensor, fill: int | None) -> Tensor:
        """Give each document's values a row. Padding holds `fill`, or else the document's last value."""
        spread = packed.flatten(0, 1).index_select(0, self._sources).unflatten(0, self._shape)
        if fill is None:
            return spread
        return spread.masked_fill(_lined_up(~self._is_real, spread), fill)

    def spread_positions(self, positions: Tensor) -> Tensor:
        """Spread positions, which may have one row for all, or M-RoPE's axes in front."""
        if positions.ndim < 3:
            return self.spread(positions.expand(self._packed_shape), None)
        by_token = rearrange(positions.expand(-1, *self._packed_shape), "axes row place -> row place axes")
        return rearrange(self.spread(by_token, None), "row place axes -> axes row place")

    def mask(self, given: Tensor | None) -> Tensor:
        """Make the rows' attention mask, in the dtype of the one that was given."""
        if given is None:
            return self._is_real.long()
        return self._is_real.to(given.dtype)

    def packed(self, result: Any, name: str = "result") -> Any:
        """Put a model's result back into the packed layout."""
        if isinstance(result, Tensor):
            return self._packed_tensor(result, name)
        if isinstance(result, Mapping):
            fields = {}
            for key, value in result.items():
                if names.is_of_media(key):
                    fields[key] = value
                elif key not in names.CACHES:
                    fields[key] = self.packed(value, key)
            return names.with_fields(result, fields)
        if isinstance(result, list | tuple):
            items = [self.packed(item, name) for item in result]
            if hasattr(result, "_fields"):
                return type(result)(*items)
            return type(result)(items)
        if is_dataclass(result) and not isinstance(result, type):
            return replace(result, **self.packed(vars(result)))
        return result

    def _packed_tensor(self, result: Tensor, name: str) -> Tensor:
        count, width = self._shape
        is_square = result.ndim == 4 and (len(result), *result.shape[2:]) == (count, width, width)
        if is_square and "attention" in name:
            return self._packed_attention(result)
        if result.shape[:2] == self._shape:
            return self._gathered(result.flatten(0, 1)).unflatten(0, self._packed_shape)
        if result.shape[:1] == (count * width,):  # such as a router's logits
            return self._gathered(result)
        if name == "pooler_output":  # of a row's first token
            return result.index_select(0, self._targets[:: self._packed_shape[1]] // width)
        raise refusal(
            f"the model does not do that by itself, and its {name} of shape {list(result.shape)} has no value for each "
            "token, so it cannot be put together from separate rows",
            "Have the model return values for each token, and reduce them in the loss.",
        )

    def _gathered(self, flat: Tensor) -> Tensor:
        gathered = flat.index_select(0, self._targets)
        if self._was_padding is None:
            return gathered
        return gathered.masked_fill(_lined_up(self._was_padding, gathered), 0)

    def _packed_attention(self, weights: Tensor) -> Tensor:
        """Put each document's attention weights on the diagonal of its packed row."""
        _, width = self._shape
        targets = self._targets.view(self._packed_shape)
        document = targets // width
        place = targets % width
        picked = weights[document[:, :, None], :, place[:, :, None], place[:, None, :]]
        are_together = document[:, :, None] == document[:, None, :]
        if self._was_padding is not None:
            are_together &= ~self._was_padding.view(self._packed_shape)[:, None, :]
        return rearrange(picked * are_together[..., None], "row query key head -> row head query key")


def _lined_up(marks: Tensor, values: Tensor) -> Tensor:
    return marks.reshape(*marks.shape, *[1] * (values.ndim - marks.ndim))
