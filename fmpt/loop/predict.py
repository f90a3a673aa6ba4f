"""`fmpt.predict`: a function's outputs for a whole data set, which the ranks share out."""

import functools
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

from fmpt.build import StepBatches
from fmpt.checkpoint import tagged
from fmpt.errors import BatchError, listing, require_flag, require_function, require_number, shown
from fmpt.loop.data import loaders, samplers
from fmpt.runtime import interrupts
from fmpt.runtime.batch import require_batches
from fmpt.runtime.scopes import refuse_function_transforms
from fmpt.sharding.comm.group import Group
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, layout_of, ready, require_state
from fmpt.step.apply import apply_through
from fmpt.step.transform import RunBlock
from fmpt.transforms.budget.outputs import RetriedOutputs

Output = Any  # dicts and tuples, whose leaves are tensors on the CPU or lists of JSON, with a member for each row


@interrupts.uninterrupted
def predict(
    state: State, fn: Callable[..., Any], batches: Iterable[Any], *, shard: bool = True, pad: float = -100
) -> Any:
    """Run `fn(model, batch)` on every batch as `apply` does, and join the outputs' rows on every rank. Collective.

    With `shard`, every rank is given all the batches, and they share them out round-robin. Otherwise a rank is given
    its own, and the rows follow rank by rank. Under a `DistributedSampler` they come in the data set's order, without
    its padding. Tensors whose other lengths differ are filled up with `pad`, and masks with False.
    """
    refuse_function_transforms("fmpt.predict")
    mesh = layout_of(require_state(state, "fmpt.predict")).mesh
    with Vote(mesh.world, "fmpt.predict"):
        require_function("fn", fn, "the model and a batch")
        require_batches("batches", batches)
        require_flag("shard", shard)
        require_number("pad", pad, least=-math.inf)
        _require_all_rows(batches)
    with samplers.for_one_pass("batches", batches, mesh, "fmpt.predict") as examples:
        is_round_robin = shard and examples is None
        sharers = mesh.data_ranks if is_round_robin else 1
        own = list(_own_outputs(ready(state), fn, _pieces(batches), sharers, pad))
    if not mesh.is_batch_leader:
        own = []
    everyones = _all_gathered(mesh.world, own)
    by_rank = [everyones[rank] for rank in mesh.batch_leaders]
    if is_round_robin:
        interleaved = itertools.chain.from_iterable(itertools.zip_longest(*by_rank))
        ordered = [output for output in interleaved if output is not None]
    else:
        ordered = list(itertools.chain.from_iterable(by_rank))
    if not ordered:
        raise BatchError("batches is empty, so there is nothing to predict. A generator serves only one pass.")
    whole = _joined(ordered, pad)
    if examples is None:
        return whole
    return _in_the_data_sets_order(whole, examples)


def _require_all_rows(batches: Any) -> None:
    if any(getattr(part, "drop_last", False) is True for part in loaders.parts_of(batches)):
        raise BatchError("batches has drop_last=True, which would lose rows. Turn it off for predict.")


def _pieces(batches: Any) -> Iterator[Any]:
    for batch in loaders.one_pass(batches):
        yield from loaders.pieces_of(batch)


def _own_outputs(
    state: State, fn: Callable[..., Any], batches: Iterator[Any], sharers: int, pad: float
) -> Iterator[Output]:
    """In each round, so many `sharers` take one batch each. A rank without one still joins the others' all-gathers."""
    mesh = layout_of(state).mesh

    def outputs_of(model: Any, given: list[Any]) -> list[Any]:
        return [fn(model, batch) for batch in given]

    def run(hook: RunBlock | None, given: list[Any]) -> list[Output]:
        return [_as_output(result) for result in apply_through(hook, state, outputs_of, (given,), {})]

    retried = RetriedOutputs(StepBatches.means, state, "fmpt.predict", run)
    while True:
        with Vote(mesh.world, "fmpt.predict") as vote:
            offered = list(itertools.islice(batches, sharers))
            checksum = 0
            if sharers > 1:
                checksum = zlib.crc32(repr(list(map(loaders.checksum_of, offered))).encode())
            vote.submit(has_one=bool(offered), checksum=checksum)
        interrupts.stop_if_told()
        if not vote.result.any("has_one"):
            return
        if not vote.result.agreed("checksum"):
            raise BatchError("The ranks were given different batches. If each has its own rows, pass shard=False.")
        at = mesh.data_rank % sharers
        mine = offered[at : at + 1]
        found = retried(mine)
        with Vote(mesh.world, "fmpt.predict", only_errors=True):
            if len(found) > 1:  # of the pieces of one batch
                found = [_joined(found, pad)]
        yield from found


def _in_the_data_sets_order(whole: Output, examples: list[samplers.Key]) -> Output:
    if _row_counts(whole) != {len(examples)}:
        raise BatchError(
            f"The samplers gave {len(examples)} examples, and fn gave {max(_row_counts(whole), default=0)} rows, so "
            "their order cannot be undone. Return one row for each example, or use a loader without a sampler."
        )
    return _rows_at(whole, sorted(range(len(examples)), key=examples.__getitem__))


def _as_output(output: Any, path: str = "output") -> Output:
    """Turn what `fn` returned for one batch into an `Output`."""
    if isinstance(output, Mapping):
        members = {}
        for key, value in output.items():
            if value is not None:
                members[str(key)] = _as_output(value, f"{path}[{key!r}]")
        return members
    if isinstance(output, tuple) and output and all(isinstance(member, str) for member in output):
        return list(output)  # as a DataLoader collates strings
    if isinstance(output, tuple):
        return tuple(_as_output(value, f"{path}[{at}]") for at, value in enumerate(output))
    if isinstance(output, np.ndarray) and output.dtype.kind in "biuf":
        output = torch.from_numpy(output.copy())
    if isinstance(output, Tensor) and output.ndim:
        dtype = torch.float32 if output.is_floating_point() and output.itemsize < 4 else output.dtype
        return output.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    if isinstance(output, Tensor):
        raise BatchError(
            f"fn's {path} is a single number, which predict cannot join along rows. Keep a dimension for the examples: "
            "do not reduce over it, nor squeeze() a batch of one."
        )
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


def _row_counts(output: Output) -> set[int]:
    return set(map(len, optree.tree_leaves(output, is_leaf=_is_rows)))


def _all_gathered(world: Group, outputs: list[Output]) -> list[list[Output]]:
    """Give every rank's outputs. They travel as JSON and safetensors."""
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


def _joined(outputs: Sequence[Output], pad: float) -> Output:
    forms = {str(optree.tree_structure(output, is_leaf=_is_rows)) for output in outputs}
    if len(forms) > 1:
        raise BatchError(
            f"fn gave outputs of different forms: {listing(sorted(forms), 2)}. Return the same for each batch."
        )

    def joined_leaf(path: tuple, *parts: Any) -> Any:
        is_a_mask = bool(path) and str(path[-1]).endswith("attention_mask")  # of integers, where -100 counts as true
        return _joined_leaf(parts, 0 if is_a_mask else pad)

    return optree.tree_map_with_path(joined_leaf, *outputs, is_leaf=_is_rows)


def _joined_leaf(parts: Sequence[Any], pad: float) -> Any:
    if all(map(_is_rows, parts)):
        return list(itertools.chain.from_iterable(parts))
    ndims = {getattr(part, "ndim", None) for part in parts}
    if len(ndims) > 1:
        raise BatchError(
            "fn gave a tensor whose number of dimensions differs between batches. Do not squeeze its rows."
        )
    row_shapes = {part.shape[1:] for part in parts}
    if len(row_shapes) == 1:
        return torch.cat(list(parts))
    largest = [max(lengths) for lengths in zip(*row_shapes, strict=True)]
    dtype = functools.reduce(torch.promote_types, {part.dtype for part in parts})
    whole = torch.full((sum(map(len, parts)), *largest), _filler(pad, dtype), dtype=dtype, device="cpu")
    for target, part in zip(whole.split(list(map(len, parts))), parts, strict=True):
        target[tuple(map(slice, part.shape))] = part
    return whole


def _filler(pad: float, dtype: torch.dtype) -> float:
    """Give the value that pads a tensor of this dtype. One that it cannot hold would turn into another."""
    if dtype == torch.bool:
        return False
    if dtype.is_floating_point or dtype.is_complex:
        return pad
    limits = torch.iinfo(dtype)
    if pad != int(pad) or not limits.min <= pad <= limits.max:
        raise BatchError(
            f"fn gave {dtype} tensors of different lengths, which cannot hold pad={shown(pad)}. Pass a whole number "
            f"from {limits.min} to {limits.max}, such as pad=0, or return a mask as .bool() and others as .long()."
        )
    return int(pad)


def _rows_at(output: Output, rows: list[int]) -> Output:
    def picked(leaf: Any) -> Any:
        if _is_rows(leaf):
            return [leaf[row] for row in rows]
        return leaf[rows]

    return optree.tree_map(picked, output, is_leaf=_is_rows)
