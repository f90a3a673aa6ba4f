"""`fmpt.predict`: a function's outputs for a whole data set, which the ranks share out."""

import itertools
import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import optree
import safetensors.torch
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from fmpt.checkpoint import tagged
from fmpt.errors import BatchError, listing, require_flag, require_function, require_number
from fmpt.loop import data
from fmpt.runtime import interrupts
from fmpt.runtime.batch import Microbatches, require_batches
from fmpt.sharding.comm.group import Group
from fmpt.sharding.comm.mesh import Mesh
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, layout_of, ready, require_state
from fmpt.step.apply import apply

Output = Any  # dicts and tuples, whose leaves are tensors on the CPU or lists of JSON, with a member for each row


@interrupts.uninterrupted
def predict(
    state: State, fn: Callable[..., Any], batches: Iterable[Any], *, shard: bool = True, pad: float = -100
) -> Any:
    """`fn(model, batch)` for every batch, as `apply` runs it, joined along the rows. Every rank gets all. Collective.

    With `shard`, every rank is given all the batches, and they take turns. Otherwise a rank is given its own, and the
    rows follow rank by rank. Under a `DistributedSampler` they come in the data set's order, without its padding.
    Tensors whose other lengths differ are filled up with `pad`.
    """
    mesh = layout_of(require_state(state, "fmpt.predict")).mesh
    with Vote(mesh.world, "fmpt.predict"):
        require_function("fn", fn, "the model and a batch")
        require_batches("batches", batches)
        require_flag("shard", shard)
        require_number("pad", pad, least=-math.inf)
        sampler = _distributing(batches, mesh)
    takes_turns = shard and sampler is None
    own = list(_own_outputs(ready(state), fn, _pieces(batches), mesh.data_ranks if takes_turns else 1))
    everyones = shared(mesh.world, own if mesh.is_batch_leader else [])
    by_rank = [everyones[rank] for rank in mesh.batch_leaders]
    if takes_turns:
        ordered = [output for turn in itertools.zip_longest(*by_rank) for output in turn if output is not None]
    else:
        ordered = list(itertools.chain(*by_rank))
    if not ordered:
        raise BatchError("batches is empty, so there is nothing to predict. A generator serves only one pass.")
    whole = joined(ordered, pad)
    return whole if sampler is None else _in_the_data_sets_order(whole, sampler, mesh)


def _distributing(batches: Any, mesh: Mesh) -> DistributedSampler | None:
    """Also refuses a loader that would lose rows."""
    parts = data.parts_of(batches)
    if any(getattr(part, "drop_last", False) is True for part in parts):
        raise BatchError("batches has drop_last=True, which would lose rows. Turn it off for predict.")
    sampler = next((part for part in parts if isinstance(part, DistributedSampler)), None)
    if sampler is not None and (sampler.rank, sampler.num_replicas) != (mesh.data_rank, mesh.data_ranks):
        raise BatchError(
            f"batches has a sampler for part {sampler.rank} of {sampler.num_replicas}, and this rank reads part "
            f"{mesh.data_rank} of {mesh.data_ranks}. Give it step.data_ranks and step.data_rank, or use no sampler."
        )
    return sampler


def _pieces(batches: Any) -> Iterator[Any]:
    for batch in data.one_pass(batches):
        yield from batch if isinstance(batch, Microbatches) else [batch]


def _own_outputs(state: State, fn: Callable[..., Any], batches: Iterator[Any], sharers: int) -> Iterator[Output]:
    """In each round, so many `sharers` take one batch each. A rank without one still serves the others' gathers."""
    mesh = layout_of(state).mesh
    while True:
        with Vote(mesh.world, "fmpt.predict") as vote:
            dealt = list(itertools.islice(batches, sharers))
            checksum = zlib.crc32(repr(list(map(data.checksum_of, dealt))).encode()) if sharers > 1 else 0
            vote.submit(has_one=bool(dealt), checksum=checksum)
        interrupts.stop_if_told()
        if not vote.result.any("has_one"):
            return
        if not vote.result.agreed("checksum"):
            raise BatchError("The ranks were given different batches. If each has its own rows, pass shard=False.")
        mine = dealt[mesh.data_rank % sharers :][:1]
        with Vote(mesh.world, "fmpt.predict"):
            results = apply(state, lambda model, given: [fn(model, batch) for batch in given], mine)
            found = list(map(plain, results))
        yield from found


def _in_the_data_sets_order(whole: Output, sampler: DistributedSampler, mesh: Mesh) -> Output:
    everyones = mesh.world.all_gather_object(list(sampler))
    indices = [index for rank in mesh.batch_leaders for index in everyones[rank]]
    if row_counts(whole) != {len(indices)}:
        raise BatchError(
            f"The samplers gave {len(indices)} examples, and fn gave {max(row_counts(whole))} rows, so their "
            "order and padding cannot be undone. Return one row for each example, or use a loader without a sampler."
        )
    places = {index: at for at, index in reversed(list(enumerate(indices)))}
    return rows_at(whole, [places[index] for index in sorted(places)])


def plain(output: Any, path: str = "output") -> Output:
    """What `fn` returned for one batch, in that form."""
    if isinstance(output, Mapping):
        return {str(key): plain(value, f"{path}[{key!r}]") for key, value in output.items() if value is not None}
    if isinstance(output, tuple):
        return tuple(plain(value, f"{path}[{at}]") for at, value in enumerate(output))
    if isinstance(output, np.ndarray) and output.dtype.kind in "biuf":
        output = torch.from_numpy(output.copy())
    if isinstance(output, Tensor) and output.ndim:
        dtype = torch.float32 if output.dtype in (torch.float16, torch.bfloat16) else output.dtype
        return output.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    if isinstance(output, list):
        try:
            return json.loads(json.dumps(output))
        except (TypeError, ValueError):
            pass
    raise BatchError(
        f"fn's {path} is a {type(output).__name__} that predict cannot join along rows. Return tensors with a row for "
        "each example, lists of strings or numbers, or dicts and tuples of those."
    )


def _is_rows(node: Any) -> bool:
    return isinstance(node, list)


def row_counts(output: Output) -> set[int]:
    return set(map(len, optree.tree_leaves(output, is_leaf=_is_rows)))


def shared(world: Group, outputs: list[Output]) -> list[list[Output]]:
    """Every rank's. They travel as JSON and safetensors."""
    if world.size == 1:
        return [outputs]
    tensors: dict[str, Tensor] = {}

    def write(node: Any) -> list[Any] | None:
        if isinstance(node, Tensor):
            key = str(len(tensors))
            tensors[key] = node
            return ["tensor", key]
        if _is_rows(node):
            return ["rows", node]  # they are JSON already
        return None

    with Vote(world, "fmpt.predict"):
        description = tagged.encode(tuple(outputs), write)
        payload = safetensors.torch.save(tensors)
    descriptions = world.all_gather_object(description)
    payloads = world.all_gather_bytes(payload)
    return [_received(description, payload) for description, payload in zip(descriptions, payloads, strict=True)]


def _received(description: Any, payload: bytes) -> list[Output]:
    tensors = safetensors.torch.load(payload)
    readers: tagged.Readers = {"tensor": lambda parts: tensors[parts[0]], "rows": lambda parts: parts[0]}
    return list(tagged.decode(description, readers))


def joined(outputs: Sequence[Output], pad: float) -> Output:
    forms = {str(optree.tree_structure(output, is_leaf=_is_rows)) for output in outputs}
    if len(forms) > 1:
        raise BatchError(
            f"fn gave outputs of different forms: {listing(sorted(forms), 2)}. Return the same for each batch."
        )
    return optree.tree_map(lambda *parts: _joined_leaf(parts, pad), *outputs, is_leaf=_is_rows)


def _joined_leaf(parts: Sequence[Any], pad: float) -> Any:
    if all(map(_is_rows, parts)):
        return [row for part in parts for row in part]
    if len({getattr(part, "ndim", None) for part in parts}) > 1:
        raise BatchError(
            "fn gave a tensor whose number of dimensions differs between batches. Do not squeeze its rows."
        )
    largest = [max(lengths) for lengths in zip(*(part.shape[1:] for part in parts), strict=True)]
    if all(list(part.shape[1:]) == largest for part in parts):
        return torch.cat(list(parts))
    padded = [part.new_full((len(part), *largest), pad) for part in parts]
    for target, part in zip(padded, parts, strict=True):
        target[tuple(map(slice, part.shape))] = part
    return torch.cat(padded)


def rows_at(output: Output, places: list[int]) -> Output:
    def picked(leaf: Any) -> Any:
        return [leaf[at] for at in places] if _is_rows(leaf) else leaf[places]

    return optree.tree_map(picked, output, is_leaf=_is_rows)
