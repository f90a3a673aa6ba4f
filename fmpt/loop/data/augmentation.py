"""Seeds what a `DataLoader` draws while it loads examples, apart from what its sampler draws.

So ranks can share an order and not their augmentation, and a loader that jumps to its place draws what it would have.
"""

import contextlib
import dataclasses
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from fmpt._compat import around_fetches, batches_by_worker
from fmpt.checkpoint import tagged
from fmpt.loop.data.loaders import DataPosition, has_examples, parts_of
from fmpt.runtime import rng
from fmpt.runtime.scopes import patched


@contextlib.contextmanager
def seeded(
    loader: Any, position: DataPosition, stream: int, fetching: Callable[[], AbstractContextManager]
) -> Iterator[None]:
    """Give a scope in which to begin a pass. Each `stream` then has an augmentation of its own.

    Where there are no workers, examples are loaded inside `fetching()`.
    """
    with contextlib.ExitStack() as stack:
        for part in parts_of(loader):
            if not isinstance(part, DataLoader) or "collate_fn" not in vars(part):
                continue
            if part.num_workers:
                stack.enter_context(patched(vars(part), _for_workers(part, position, stream)))
            elif has_examples(part) and (stream or position.start):
                stack.enter_context(patched(vars(part), around_fetches(part, fetching)))
        yield


def _for_workers(loader: DataLoader, position: DataPosition, stream: int) -> dict[str, Any]:
    can_jump = hasattr(loader, "load_state_dict")
    if not can_jump and not stream and not position.start:
        return {}
    worker = _Worker(loader.worker_init_fn, loader.collate_fn, stream, position.start)
    if can_jump:
        worker.served = _served(loader, position)
    # A stream may draw its order as it begins, so the ranks draw alike until it has given a batch.
    worker.begins_alike = not has_examples(loader)
    return {"worker_init_fn": worker.begin, "collate_fn": worker.collate}


def _served(loader: DataLoader, position: DataPosition) -> list[int]:
    """Give the number of each worker's next batch. Where that is not known, it is one that no worker has reached."""
    workers = loader.num_workers
    if position.loader is None:
        return [0] * workers
    served = batches_by_worker(tagged.decode(position.loader), workers, is_a_stream=not has_examples(loader))
    return served or [position.batch << 32] * workers


@dataclasses.dataclass
class _Worker:
    """Wraps a loader's `worker_init_fn` and `collate_fn`. Each worker process has a copy of its own.

    Given `served`, the generators are seeded anew for each batch, by its number.
    """

    user_init: Callable[[int], object] | None
    user_collate: Callable[[Any], Any]
    stream: int
    start: int
    served: list[int] | None = None
    begins_alike: bool = False
    number: int = 0  # of the batch that this worker loads next
    keys: tuple[int, ...] = ()  # of torch, Python and NumPy, as the user's `worker_init_fn` has left them

    def begin(self, worker: int) -> None:
        """Seed a new worker."""
        info = get_worker_info()
        assert info is not None
        if not self.begins_alike and (self.stream or self.start):
            key = rng.derive(info.seed, self.stream, self.start)
            object.__setattr__(info, "seed", key)  # from which users seed generators of their own
            _seed(key, key, rng.derive(key))
        if self.user_init is not None:
            self.user_init(worker)
        if self.served is None and not self.begins_alike:
            return
        self.keys = int(torch.randint(1 << 62, ())), random.getrandbits(62), int(np.random.randint(1 << 31))
        if self.served is not None:
            self.number = self.served[worker]
        self._seed_next_batch()

    def collate(self, examples: Any) -> Any:
        """Finish a batch, and seed the next."""
        batch = self.user_collate(examples)
        self.number += 1
        if self.keys:
            self._seed_next_batch()
        return batch

    def _seed_next_batch(self) -> None:
        stream = self.stream
        if self.begins_alike and not self.number:
            stream = 0
        _seed(*(rng.derive(key, self.number, stream) for key in self.keys))


def _seed(of_torch: int, of_python: int, of_numpy: int) -> None:
    torch.manual_seed(of_torch)
    random.seed(of_python)
    np.random.seed(of_numpy % 2**32)
