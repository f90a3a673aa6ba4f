"""Takes batches from each rank's loader in step, so that a loader which ends early or raises hangs nobody."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fmpt.runtime import rng
from fmpt.runtime.batch import Microbatches
from fmpt.sharding.comm.agree import Agreement
from fmpt.sharding.comm.group import Group
from fmpt.sharding.layout import HOST

_END = object()


class Alarm(Exception):
    """Raised on all ranks together, between two batches."""


def in_step(
    world: Group, batches: Iterable[Any], prepare: Callable[[Any], Any], alarm: Callable[[], bool] = bool
) -> Iterator[Any]:
    """This rank's prepared batches, and then empty ones for as long as any other rank has some.

    The one vote for each batch also asks whether any rank's `alarm` has gone off, and raises `Alarm` if so.
    """
    mine = itertools.chain(batches)  # calls iter() late, inside the scope that shares errors
    while True:
        with Agreement(world, "fmpt.fit") as agreement:
            batch = _END if alarm() else next(mine, _END)
            agreement.numbers = [batch is not _END, alarm()]
            batch = Microbatches([]) if batch is _END else prepare(batch)
        any_batch, any_alarm, *_ = agreement.tally.most
        if any_alarm:
            raise Alarm
        if not any_batch:
            return
        yield batch


def epoch_of(loader: Any, key: int, epoch: int, skip: int) -> Iterator[Any]:
    """One pass over `loader` from batch `skip` on, in an order that is the same on all ranks and after a restart."""
    source = getattr(loader, "loader", loader)  # what `fmpt.group` groups
    for holder in (source, getattr(source, "sampler", None), getattr(source, "batch_sampler", None)):
        if set_epoch := getattr(holder, "set_epoch", None):
            set_epoch(epoch)
    with rng.borrowed(HOST) as seed:  # a DataLoader draws its order when it gives its first batch
        seed(rng.derive(key, epoch))
        batches = iter(loader)
        first = list(itertools.islice(batches, 1))
    yield from itertools.islice(itertools.chain(first, batches), skip, None)
