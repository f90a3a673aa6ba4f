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
def resuming(trainer: Any, checkpoint_states: list[dict[str, Any]]) -> Iterator[None]:
    """Put the saved states back just before the first batch is fetched, if the number of ranks is the same."""
    loop = trainer.fit_loop.epoch_loop
    device = trainer.strategy.root_device
    start_epoch = loop.on_run_start
    is_pending = len(checkpoint_states) == trainer.world_size

    def on_run_start(data_fetcher: Any) -> None:
        nonlocal is_pending
        start_epoch(data_fetcher)
        if not is_pending:
            return
        is_pending = False
        _restore(device, checkpoint_states[trainer.global_rank])
        if not loop.batch_progress.current.ready:
            iter(data_fetcher)  # the loader draws its seeds here, as it does at the start of any other epoch

    with changed(loop, "on_run_start", on_run_start):
        yield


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
