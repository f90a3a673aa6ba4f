"""Each rank's random number generators in a checkpoint, so that a resumed run draws what an unbroken one would."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import optree
import torch

from fmpt.integrations.front_ends import changed

KEY = "fmpt_generators"  # in a checkpoint, where Lightning ignores it


def of_all_ranks(device: torch.device, ranks: int) -> list[dict[str, Any]]:
    """Give the generators' states by rank, in types that `torch.load(weights_only=True)` reads. Collective."""
    found = [_states(device)] * ranks
    if ranks > 1:
        torch.distributed.all_gather_object(found, found[0])
    return found


@contextlib.contextmanager
def resumed(trainer: Any, saved: list[dict[str, Any]]) -> Iterator[None]:
    """Give the scope of a run's epochs, which go on from the `saved` states if the number of ranks is the same."""
    if len(saved) != trainer.world_size:
        yield
        return
    loop = trainer.fit_loop.epoch_loop
    device = trainer.strategy.root_device
    start_epoch = loop.on_run_start
    is_first = True

    def on_run_start(data_fetcher: Any) -> None:
        """A loader draws its seeds at an epoch's start. That of a resumed run has done so too early."""
        nonlocal is_first
        before = _states(device)
        start_epoch(data_fetcher)
        if is_first and not loop.batch_progress.current.ready and not _would_lose_a_batch(data_fetcher):
            _restore(device, before)  # Lightning starts the loader again after some checkpoints, and not after others
            iter(data_fetcher)
        is_first = False

    _restore(device, saved[trainer.global_rank])
    with changed(loop, "on_run_start", on_run_start):
        yield


def _would_lose_a_batch(data_fetcher: Any) -> bool:
    """Lightning fetches ahead from a loader without a length, and one that saves its place would go on from there."""
    loaders = data_fetcher.combined_loader.flattened
    return data_fetcher.fetched > 0 and any(hasattr(loader, "load_state_dict") for loader in loaders)


def _states(device: torch.device) -> dict[str, Any]:
    states = {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": optree.tree_map(lambda value: np.asarray(value).tolist(), np.random.get_state(legacy=False)),
    }
    if device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(device)
    return states


def _restore(device: torch.device, states: dict[str, Any]) -> None:
    torch.set_rng_state(states["torch"])
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)
