"""`fmpt.predict`: a function's outputs for a whole data set, which the ranks share out."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from fmpt.errors import BatchError, require_flag, require_function, require_number
from fmpt.runtime import interrupts
from fmpt.runtime.apply import apply
from fmpt.runtime.batch import Microbatches, require_batches
from fmpt.sharding.comm.agree import Agreement
from fmpt.sharding.mesh import Mesh
from fmpt.state import State, layout_of, ready, require_state
from fmpt.tools.loop import loaders, outputs
from fmpt.tools.loop.outputs import Output

_HAS_ONE, _CHECKSUM = range(2)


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
    with Agreement(mesh.world, "fmpt.predict"):
        require_function("fn", fn, "the model and a batch")
        require_batches("batches", batches)
        require_flag("shard", shard)
        require_number("pad", pad, least=-math.inf)
        sampler = _distributing(batches, mesh)
    takes_turns = shard and sampler is None
    own = list(_own_outputs(ready(state), fn, _pieces(batches), mesh.data_ranks if takes_turns else 1))
    everyones = outputs.shared(mesh.world, own if mesh.speaks_for_its_rows else [])
    by_rank = [everyones[rank] for rank in mesh.speakers]
    if takes_turns:
        ordered = [output for turn in itertools.zip_longest(*by_rank) for output in turn if output is not None]
    else:
        ordered = list(itertools.chain(*by_rank))
    if not ordered:
        raise BatchError("batches is empty, so there is nothing to predict. A generator serves only one pass.")
    whole = outputs.joined(ordered, pad)
    return whole if sampler is None else _in_the_data_sets_order(whole, sampler, mesh)


def _distributing(batches: Any, mesh: Mesh) -> DistributedSampler | None:
    """Also refuses a loader that would lose rows."""
    parts = loaders.parts_of(batches)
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
    for batch in loaders.one_pass(batches):
        yield from batch if isinstance(batch, Microbatches) else [batch]


def _own_outputs(state: State, fn: Callable[..., Any], batches: Iterator[Any], sharers: int) -> Iterator[Output]:
    """In each round, so many `sharers` take one batch each. A rank without one still serves the others' gathers."""
    mesh = layout_of(state).mesh
    while True:
        with Agreement(mesh.world, "fmpt.predict") as agreement:
            dealt = list(itertools.islice(batches, sharers))
            checksum = zlib.crc32(repr(list(map(loaders.checksum_of, dealt))).encode()) if sharers > 1 else 0
            agreement.numbers = [bool(dealt), checksum]
        interrupts.stop_if_told()
        if not agreement.tally.most[_HAS_ONE]:
            return
        if not agreement.tally.agreed(_CHECKSUM):
            raise BatchError("The ranks were given different batches. If each has its own rows, pass shard=False.")
        mine = dealt[mesh.data_rank % sharers :][:1]
        with Agreement(mesh.world, "fmpt.predict"):
            results = apply(state, lambda model, given: [fn(model, batch) for batch in given], mine)
            found = list(map(outputs.plain, results))
        yield from found


def _in_the_data_sets_order(whole: Output, sampler: DistributedSampler, mesh: Mesh) -> Output:
    everyones = mesh.world.share(list(sampler))
    indices = [index for rank in mesh.speakers for index in everyones[rank]]
    if outputs.row_counts(whole) != {len(indices)}:
        raise BatchError(
            f"The samplers gave {len(indices)} examples, and fn gave {max(outputs.row_counts(whole))} rows, so their "
            "order and padding cannot be undone. Return one row for each example, or use a loader without a sampler."
        )
    places = {index: at for at, index in reversed(list(enumerate(indices)))}
    return outputs.rows_at(whole, [places[index] for index in sorted(places)])
