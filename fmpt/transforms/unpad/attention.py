"""Attention on a packed row: each row's own tokens attend to that row's path, under the mask that the model has made.

The mask also shows whether that is exact. No token may see a hole, and all copies of a token must see the same.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fmpt._compat import storage_address, version
from fmpt.runtime.scopes import ProcessWide
from fmpt.transforms.unpad.tokens import Path, Tokens

_PAIRS_IN_A_LAUNCH = {"cpu": 1 << 11, "cuda": 1 << 21}  # of a query and a key, which cost as much as a further call
_ALIGNMENT = {"cpu": 1, "cuda": 16}
_MASKS_KEPT = 4


class Unfit(Exception):
    """A module cannot run on these tokens."""


class Bundle(NamedTuple):
    """Rows that attend in one call, each filled up to so many queries and keys."""

    rows: int
    queries: int
    keys: int
    mask: Tensor | None
    is_causal: bool


class Plan(NamedTuple):
    """All bundles, with the numbers of their tokens end to end."""

    bundles: list[Bundle]
    queries: Tensor
    keys: Tensor
    results: Tensor  # where each token's query is


def attend_to_rows(
    tokens: Tokens,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Do what `scaled_dot_product_attention` does on the rows, for operands of the shape (1, heads, tokens, width).

    With dropout it runs on the rows themselves, and so draws their random numbers.
    """
    operands = query, key, value
    if not all(is_packed_by_head(operand, tokens) for operand in operands) or (dropout_p and tokens.shares):
        raise Unfit
    plan = _plan_for(tokens, attn_mask, is_causal)
    if not dropout_p:
        with without_cudnn_attention:
            return _attend(plan, query, key, value, options)
    query, key, value = (by_row(tokens.unpack(by_token(operand)), tokens.rows) for operand in operands)
    result = F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    return by_row(tokens.pack(by_token(result)), 1)


def is_packed_by_head(value: Tensor, tokens: Tokens) -> bool:
    """Tell whether a tensor has the shape (1, heads, tokens, width)."""
    return value.ndim == 4 and value.shape[0] == 1 and value.shape[2] == tokens.length


def _attend(plan: Plan, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
    query_sizes = [bundle.rows * bundle.queries for bundle in plan.bundles]
    key_sizes = [bundle.rows * bundle.keys for bundle in plan.bundles]
    queries = by_token(query).index_select(0, plan.queries).split(query_sizes)
    keys = by_token(key).index_select(0, plan.keys).split(key_sizes)
    values = by_token(value).index_select(0, plan.keys).split(key_sizes)
    results = []
    for bundle, *operands in zip(plan.bundles, queries, keys, values, strict=True):
        query, key, value = (by_row(operand, bundle.rows) for operand in operands)
        result = F.scaled_dot_product_attention(query, key, value, bundle.mask, is_causal=bundle.is_causal, **options)
        results.append(by_token(result))
    return by_row(torch.cat(results).index_select(0, plan.results), 1)


def by_token(x: Tensor) -> Tensor:
    """Turn (rows, heads, positions, width) into (rows x positions, heads, width)."""
    return x.transpose(1, 2).flatten(0, 1)


def by_row(x: Tensor, rows: int) -> Tensor:
    """Undo `by_token`."""
    return x.unflatten(0, (rows, -1)).transpose(1, 2)


def _plan_for(tokens: Tokens, mask: Tensor | None, is_causal: bool) -> Plan:
    """Give the plan for a mask over the rows, which most layers have in common. Raises `Unfit` if there is none."""
    key: Hashable = is_causal
    if mask is not None:
        if mask.requires_grad or is_causal or not _is_over_the_rows(mask, tokens):
            raise Unfit
        key = storage_address(mask), mask.storage_offset(), mask.shape, mask.stride(), mask.dtype, version(mask)
    if key not in tokens.attention:
        if len(tokens.attention) == _MASKS_KEPT:
            tokens.attention.clear()
        tokens.attention[key] = mask, _plan(tokens, _whole_mask(tokens, mask, is_causal))  # which keeps its address
    _, plan = tokens.attention[key]
    if plan is None:
        raise Unfit
    return plan


def _is_over_the_rows(mask: Tensor, tokens: Tokens) -> bool:
    if not 2 <= mask.ndim <= 4:
        return False
    rows, _, queries, keys = (1,) * (4 - mask.ndim) + mask.shape
    return rows in (1, tokens.rows) and queries in (1, tokens.width) and keys == tokens.width


def _whole_mask(tokens: Tokens, mask: Tensor | None, is_causal: bool) -> Tensor:
    if mask is None:
        mask = torch.ones(tokens.width, tokens.width, dtype=torch.bool, device=tokens.device)
    if is_causal:
        mask = mask.tril()
    mask = mask[(None,) * (4 - mask.ndim)]
    return mask.expand(tokens.rows, -1, tokens.width, -1)


def _plan(tokens: Tokens, mask: Tensor) -> Plan | None:
    """On a GPU, the host waits once to learn what the mask allows."""
    faults = []
    own_masks = {}
    forms = []
    before = None
    for path in tokens.paths:
        positions = tokens.on_device(path.positions)
        of_queries = mask[path.row].index_select(1, positions)
        on_the_path = of_queries.index_select(2, positions)
        faults.append(_sees_a_hole(of_queries, on_the_path))
        if before is not None and path.shared:
            faults.append(_differ_at_the_start(before, on_the_path, path.shared))
        own_masks[path.row] = on_the_path[:, path.shared :].clone()
        forms.append(_form(own_masks[path.row], path))
        before = on_the_path
    is_wrong, *flags = torch.cat([torch.stack(faults).any()[None], *forms]).tolist()
    if is_wrong:
        return None
    causal = {path.row for path, flag in zip(tokens.paths, flags[0::2], strict=True) if flag}
    unmasked = {path.row for path, flag in zip(tokens.paths, flags[1::2], strict=True) if flag}
    return _bundled(tokens, own_masks, causal, unmasked)


def _allowed(mask: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return mask
    return mask > torch.finfo(mask.dtype).min / 2


def _sees_a_hole(of_queries: Tensor, on_the_path: Tensor) -> Tensor:
    """A query for which a finite mask allows nothing sees all positions alike."""
    fault = _allowed(of_queries).count_nonzero() != _allowed(on_the_path).count_nonzero()
    if of_queries.dtype == torch.bool:
        return fault
    return fault | ~_allowed(on_the_path).any(2).all()


def _differ_at_the_start(first: Tensor, second: Tensor, shared: int) -> Tensor:
    differ = (first[:, :shared, :shared] != second[:, :shared, :shared]).any()
    return differ | _allowed(first[:, :shared, shared:]).any() | _allowed(second[:, :shared, shared:]).any()


def _form(own: Tensor, path: Path) -> Tensor:
    """Tell whether a row's mask is the plain causal one, and whether it hides nothing. Kernels are faster for those."""
    is_plain = own if own.dtype == torch.bool else own == 0
    triangle = torch.ones(own.shape[1:], dtype=torch.bool, device=own.device).tril()
    is_causal = (is_plain == triangle).all() & (_allowed(own) == triangle).all() & (not path.shared)
    return torch.stack([is_causal, is_plain.all()])


def _bundled(tokens: Tokens, masks: dict[int, Tensor], causal: set[int], unmasked: set[int]) -> Plan:
    asking = [path for path in tokens.paths if len(path.positions) > path.shared]
    groups = _alike([path for path in asking if path.row in causal], tokens.device)
    groups += _alike([path for path in asking if path.row not in causal], tokens.device)
    aligned = functools.partial(_rounded_up, step=_ALIGNMENT[tokens.device.type])
    bundles = []
    queries: list[np.ndarray] = []
    keys: list[np.ndarray] = []
    results = np.zeros(tokens.length, np.int64)
    start = 0
    for paths in groups:
        query_count = aligned(max(map(_queries, paths)))
        key_count = aligned(max(len(path.positions) for path in paths))
        for path in paths:
            numbers = tokens.numbers[path.row, path.positions]
            results[numbers[path.shared :]] = np.arange(start, start + _queries(path))
            start += query_count
            queries.append(np.resize(numbers[path.shared :], query_count))
            keys.append(np.resize(numbers, key_count))
        is_causal = paths[0].row in causal
        is_full = all(path.row in unmasked and len(path.positions) == key_count for path in paths)
        mask = None
        if not is_causal and not is_full:
            mask = torch.stack([_filled_up(masks[path.row], query_count, key_count) for path in paths])
        bundles.append(Bundle(len(paths), query_count, key_count, mask, is_causal))
    results = results[tokens.numbers.ravel()[tokens.firsts]]  # a spare token goes on repeating its first
    return Plan(bundles, *map(tokens.on_device, [np.concatenate(queries), np.concatenate(keys), results]))


def _queries(path: Path) -> int:
    return len(path.positions) - path.shared


def _rounded_up(count: int, step: int) -> int:
    return count + -count % step


def _alike(paths: list[Path], device: torch.device) -> list[list[Path]]:
    """Put rows of like size together, as long as filling them up costs less than another call."""
    groups: list[list[Path]] = []
    for path in sorted(paths, key=_queries, reverse=True):
        if groups and _waste([*groups[-1], path]) <= _PAIRS_IN_A_LAUNCH[device.type]:
            groups[-1].append(path)
        else:
            groups.append([path])
    return groups


def _waste(paths: list[Path]) -> int:
    filled_up = len(paths) * _queries(paths[0]) * max(len(path.positions) for path in paths)
    return filled_up - sum(_queries(path) * len(path.positions) for path in paths)


def _filled_up(mask: Tensor, queries: int, keys: int) -> Tensor:
    """Further keys are hidden. Further queries, whose results nobody reads, see everything."""
    hidden, shown = (False, True) if mask.dtype == torch.bool else (-torch.inf, 0.0)
    mask = F.pad(mask, (0, keys - mask.shape[2]), value=hidden)
    return F.pad(mask, (0, 0, 0, queries - mask.shape[1]), value=shown)


@contextlib.contextmanager
def _turning_cudnn_attention_off() -> Iterator[None]:
    """The memory-efficient kernel takes over, which accepts any mask. A user who has turned that off keeps cuDNN."""
    flags = torch.backends.cuda
    before = flags.cudnn_sdp_enabled()
    flags.enable_cudnn_sdp(before and not flags.mem_efficient_sdp_enabled())
    try:
        yield
    finally:
        flags.enable_cudnn_sdp(before)


# From sm_90 on, torch prefers cuDNN's attention, which takes up to a second to plan for each new shape.
without_cudnn_attention = ProcessWide(_turning_cudnn_attention_off)
