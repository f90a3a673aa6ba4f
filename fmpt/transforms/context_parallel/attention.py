"""Attention over a row whose positions are spread over ranks. The model's own mask is applied after the exchange.

*By heads*, the ranks exchange positions for heads, and each attends over the whole row. *By queries*, they all-gather
the keys and values. The first needs less memory, and the second no heads that divide.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fmpt._compat import function_modes
from fmpt.model.huggingface.attention_functions import SINKS, takes_any_heads
from fmpt.positions.attention import Attention, OnWholeRows
from fmpt.positions.sandbox import says_nothing_of_a_module
from fmpt.transforms.context_parallel.share import Share

_TRIED = 4  # queries
_ROUNDING = {2: 3e-2, 4: 2e-4, 8: 2e-4}  # by the bytes of a value


def attend(call: Attention, share: Share, has_own_keys: bool, known: dict[Hashable, bool]) -> Tensor:
    """Give the result at this rank's positions, which its queries have. So have its keys, if they are its own.

    The mask and the options are for the whole row. `known` tells which of transformers' functions take any queries.
    """
    if call.module is None:
        call = _as_autocast_has_it(call)
    is_a_kernel = call.module is None or takes_any_heads(call.module)
    if has_own_keys and is_a_kernel:
        return _with_a_kernel(call, share)
    if has_own_keys:
        call = _with_all_keys(call, share)
    if call.module is None:
        return _by_queries(call, share)
    if not is_a_kernel and _takes_any_queries(call, share, known):
        return _for_these_queries(call, share, lambda rows: share.take(rows, rows.ndim - 2)).run()[0]
    result, _ = call._replace(query=share.join(call.query, 2)).run()
    return share.take(result, 2)


def _as_autocast_has_it(call: Attention) -> Attention:
    """Cast before the exchange what torch would cast after it."""
    device = call.query.device.type
    if not torch.is_autocast_enabled(device) or call.query.dtype == torch.float64:
        return call
    query, key, value = (each.to(torch.get_autocast_dtype(device)) for each in (call.query, call.key, call.value))
    return call._replace(query=query, key=key, value=value)


def _with_a_kernel(call: Attention, share: Share) -> Tensor:
    """Heads that are left over go by queries. Where that cannot be, some ranks repeat a head."""
    heads = call.query.shape[1]
    even = heads - heads % share.peers.size
    if even == heads:
        return _by_heads(call, share)
    if call.module is not None or any(isinstance(mode, OnWholeRows) for mode in function_modes()):
        numbers = torch.arange(even + share.peers.size, device=call.query.device).clamp(max=heads - 1)
        repeated = _of_heads(_in_groups_of(call, 1), lambda x, dim, group: x.index_select(dim, numbers))
        return _by_heads(repeated, share)[:, :heads]
    if not even:
        return _by_queries(_with_all_keys(call, share), share)
    call = _in_groups_of(call, math.gcd(even // share.peers.size, _group(call)))
    first = _by_heads(_run_of_heads(call, 0, even), share)
    rest = _by_queries(_with_all_keys(_run_of_heads(call, even, heads - even), share), share)
    return torch.cat([first.transpose(1, 2), rest.transpose(1, 2)], 2).transpose(1, 2)


# By heads


def _by_heads(call: Attention, share: Share) -> Tensor:
    each = call.query.shape[1] // share.peers.size
    call = _in_groups_of(call, math.gcd(each, _group(call)))
    own = _run_of_heads(call, each * share.peers.rank, each)
    query, key, value = map(share.to_heads, (call.query, call.key, call.value))
    result, _ = own._replace(query=query, key=key, value=value).run()
    return share.to_positions(result)


def _group(call: Attention) -> int:
    """Count the queries' heads that share a head of keys."""
    return call.query.shape[1] // call.key.shape[1]


def _in_groups_of(call: Attention, size: int) -> Attention:
    """Repeat the heads of keys and values, so that each serves so many heads of queries."""
    times = _group(call) // size
    if times == 1:
        return call
    return call._replace(key=call.key.repeat_interleave(times, 1), value=call.value.repeat_interleave(times, 1))


def _run_of_heads(call: Attention, start: int, count: int) -> Attention:
    return _of_heads(call, lambda x, dim, group: x.narrow(dim, start // group, count // group))


def _of_heads(call: Attention, choose: Callable[[Tensor, int, int], Tensor]) -> Attention:
    """Apply `choose(tensor, dim, group)` to all that has heads. Each of those serves a group of the queries'."""
    heads = call.query.shape[1]

    def of_scores(value: Any) -> Any:
        if isinstance(value, Tensor) and value.ndim >= 3 and value.shape[-3] == heads > 1:
            return choose(value, value.ndim - 3, 1)
        return value

    options = {name: of_scores(value) if _is_by_score(value) else value for name, value in call.options.items()}
    if options.get(SINKS) is not None:
        options[SINKS] = choose(options[SINKS], 0, 1)
    key, value = (choose(operand, 1, _group(call)) for operand in (call.key, call.value))
    return call._replace(
        query=choose(call.query, 1, 1), key=key, value=value, mask=of_scores(call.mask), options=options
    )


def _is_by_score(option: Any) -> bool:
    return isinstance(option, Tensor) and option.ndim == 4


# By queries


def _with_all_keys(call: Attention, share: Share) -> Attention:
    return call._replace(key=share.join(call.key, 2), value=share.join(call.value, 2))


def _for_these_queries(call: Attention, share: Share, choose: Callable[[Tensor], Tensor]) -> Attention:
    """Apply `choose` to the mask and to any bias, if they have a row for each of the whole row's queries."""

    def chosen(value: Any) -> Any:
        if isinstance(value, Tensor) and value.shape[-2:-1] == (share.length,) and value.ndim in dimensions:
            return choose(value)
        return value

    dimensions = (2, 3, 4) if call.module is None else (3, 4)
    return call._replace(mask=chosen(call.mask), options={name: chosen(value) for name, value in call.options.items()})


def _by_queries(call: Attention, share: Share) -> Tensor:
    """Attend with torch's function, which has all keys and this rank's queries."""
    if call.options.get("is_causal"):
        call = call._replace(options=call.options | {"is_causal": False})
        if call.mask is None and call.key.shape[2] == share.length:
            return _causally(call, share)
        call = call._replace(mask=_with_a_triangle(call, share.length))
    return _for_these_queries(call, share, lambda rows: share.take(rows, rows.ndim - 2)).run()[0]


def _with_a_triangle(call: Attention, queries: int) -> Tensor:
    allowed = torch.ones(queries, call.key.shape[2], dtype=torch.bool, device=call.key.device).tril()
    if call.mask is None:
        return allowed
    if call.mask.dtype == torch.bool:
        return call.mask & allowed
    return call.mask.where(allowed, -torch.inf)


def _causally(call: Attention, share: Share) -> Tensor:
    """Each chunk attends to the keys up to its end. Beyond the row it repeats a result, since zeros might give NaN."""
    results: list[Tensor] = []
    for here, there, count in share.runs(share.peers.rank):
        if count:
            key, value = (operand[:, :, : there + count] for operand in (call.key, call.value))
            query = call.query[:, :, here : here + count]
            results.append(_as_the_last(call._replace(query=query, key=key, value=value)))
        if count < share.chunk:
            results.append(results[-1][:, :, -1:].expand(-1, -1, share.chunk - count, -1))
    return torch.cat(results, 2)


def _as_the_last(call: Attention) -> Tensor:
    """Attend causally with the queries of the keys' last positions, and without a mask of their product's size.

    The CPU has no kernel for that. With the queries in reverse, though, each row of the mask is the one before it
    moved by one, so all are views of one vector.
    """
    queries = call.query.shape[2]
    keys = call.key.shape[2]
    if not call.query.is_cpu:
        from torch.nn.attention.bias import causal_lower_right  # which loads the compiler

        mask = causal_lower_right(1, 1)  # its constructor allocates host memory of the size that it is given
        mask.seq_len_q = queries
        mask.seq_len_kv = keys
        return _in_groups_of(call, 1)._replace(mask=mask).run()[0]
    line = F.pad(call.query.new_zeros(keys), (0, queries - 1), value=-torch.inf)
    result, _ = call._replace(query=call.query.flip(2), mask=line.as_strided((queries, keys), (1, 1))).run()
    return result.flip(2)


def _takes_any_queries(call: Attention, share: Share, known: dict[Hashable, bool]) -> bool:
    """Tell whether a function gives a query one result wherever it stands, as one that makes its own mask does not."""
    tensors = [name for name, value in {"mask": call.mask, **call.options}.items() if isinstance(value, Tensor)]
    key: tuple = call.function, type(call.module), tuple(tensors), repr(_numbers(call)), share.length.bit_length()
    if key not in known:
        known[key] = share.peers.all_have(_gives_one_result(call, share))
    return known[key]


def _numbers(call: Attention) -> dict[str, Any]:
    return {name: value for name, value in call.options.items() if isinstance(value, int | float)}


@torch.no_grad()
def _gives_one_result(call: Attention, share: Share) -> bool:
    if call.drops_out:
        call = call._replace(options=call.options | {"dropout": 0.0})
    call = _for_these_queries(call, share, lambda rows: share.take(rows, rows.ndim - 2))
    own = Share(share.peers, call.query.shape[2])
    places = torch.linspace(own.length - 1, 0, _TRIED + 1, device=call.query.device).long()
    few = _for_these_queries(call, own, lambda rows: rows.index_select(rows.ndim - 2, places))
    try:
        want = call.run()[0].index_select(2, places)
        got = few._replace(query=call.query.index_select(2, places)).run()[0]
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:  # such as shapes that do not match
        if says_nothing_of_a_module(error):
            raise
        return False
    return got.shape == want.shape and bool(
        (got - want).float().norm() <= _ROUNDING[got.itemsize] * want.float().norm()
    )
