"""Takes batches from each rank's loader in step, so that a loader which ends early or raises hangs nobody."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from fmpt._compat import watch_loader_workers
from fmpt.runtime.batch import Microbatches
from fmpt.sharding.comm.agree import Agreement
from fmpt.sharding.mesh import Mesh
from fmpt.tools.loop.loaders import END, checksum_of

_HAS_ONE, _TOKENS, _CHECKSUM = range(3)


class Fed(NamedTuple):
    batch: Any  # empty if this rank's loader has ended
    tokens: float  # of all ranks
    is_alike: bool  # on all ranks, if that was asked


def feed(mesh: Mesh, read: Callable[[], Any], prepare: Callable[[Any], Any], compare: bool = False) -> Fed | None:
    """The next batch, or None when no rank has one. It takes one vote."""
    with Agreement(mesh.world, "fmpt.fit") as agreement:
        given = read()
        batch = Microbatches([]) if given is END else prepare(given)
        agreement.numbers = [given is not END, _tokens(batch), checksum_of(given) if compare else 0]
    tally = agreement.tally
    if not tally.most[_HAS_ONE]:
        return None
    tokens = tally.total[_TOKENS] * mesh.data_ranks / mesh.ranks
    return Fed(batch, tokens, compare and tally.agreed(_CHECKSUM) and bool(tally.most[_CHECKSUM]))


def _tokens(batch: Any) -> float:
    """Padding counts only if the mask is on a GPU, where reading it would wait for the last step."""
    if isinstance(batch, Microbatches):
        return sum(map(_tokens, batch))
    if not isinstance(batch, Mapping) or not isinstance(ids := batch.get("input_ids"), Tensor):
        return 0
    mask = batch.get("attention_mask")
    if isinstance(mask, Tensor) and mask.is_cpu and mask.shape == ids.shape:
        return int(mask.count_nonzero())
    return ids.numel()


@contextlib.contextmanager
def workers_fail_only_when_read() -> Iterator[None]:
    """When a loader's worker dies, torch raises wherever the program is, such as in a save. Its loader notices too."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    watch_loader_workers()
    torchs = signal.getsignal(signal.SIGCHLD)

    def quietly(number: int, frame: Any) -> None:
        if callable(torchs):
            with contextlib.suppress(RuntimeError):
                torchs(number, frame)

    signal.signal(signal.SIGCHLD, quietly)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, torchs or signal.SIG_DFL)
