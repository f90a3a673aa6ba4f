"""A budget's size: whether a state leaves room in it, and holding a GPU's allocator to it."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fmpt.errors import ConfigError
from fmpt.ops.stored import arrays_of
from fmpt.report import size_text
from fmpt.sharding.layout.flat import Flat
from fmpt.state import State, layout_of
from fmpt.step.contents import contents
from fmpt.step.transform import Transform
from fmpt.transforms.budget import resident


class Bytes(int):
    """A size that prints with its unit."""

    def __repr__(self) -> str:
        return size_text(self)


def limit_of(transforms: Iterable[Transform]) -> int:
    """Give the budget among some transforms, or 0."""
    for transform in transforms:
        if transform.name == "budget":
            return transform.settings["limit"]
    return 0


def state_bytes(state: State) -> int:
    """Count what a state holds on the device that computes."""
    return _bytes_on(layout_of(state).device, contents(state).values())


def update_bytes(state: State) -> int:
    """Count what an update allocates on that device, unless its step donates."""
    layout = layout_of(state)
    frozen = state.params.stored[len(layout.trainable) :]
    return state_bytes(state) - _bytes_on(layout.device, [array for each in frozen for array in arrays_of(each)])


def _bytes_on(device: torch.device, items: Iterable[Flat | Tensor]) -> int:
    """Storages that share their memory until one is written count twice."""
    sizes = {}
    for item in items:
        for stored in item.stored if isinstance(item, Flat) else [item]:
            for array in arrays_of(stored):
                if array.device == device:
                    storage = array.untyped_storage()
                    sizes[id(storage)] = storage, storage.nbytes()
    return sum(nbytes for _, nbytes in sizes.values())


def require_room(limit: int, state: State, training: bool, donates: bool) -> None:
    """Refuse a budget that is exceeded however small the batch."""
    layout = layout_of(state)
    needs = {"the state": state_bytes(state)}
    if training:
        needs["its gradients"] = sum(layout.size(each, "master") * each.dtype.itemsize for each in layout.trainable)
    if training and not donates:
        needs["the next state"] = update_bytes(state)
    if layout.device.type == "cpu":
        spare = resident.make_room(limit, sum(needs.values()) - needs["the state"])
        needs["the rest of the process"] = max(limit - spare - sum(needs.values()), 0)
    total = sum(needs.values())
    if total <= limit:
        return
    parts = ", ".join(f"{size_text(nbytes)} for {what}" for what, nbytes in needs.items())
    remedy = (
        "Raise it, or hold less with zero=3 on more ranks, compact=True, offload=True on a GPU, or LoRA with "
        "quantize=. fmpt.plan(model, ranks, memory) compares those."
    )
    if total - needs.get("the next state", 0) <= limit:
        remedy = "Pass donate=True, or raise it."
    raise ConfigError(
        f"The budget is {size_text(limit)}, and a rank needs {size_text(total)} without any activations: {parts}. "
        + remedy
    )


@contextlib.contextmanager
def capped(device: torch.device, limit: int) -> Iterator[None]:
    """Give a scope in which torch reserves at most `limit` bytes of a GPU, and else raises `OutOfMemoryError`."""
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.get_per_process_memory_fraction(device)
    fraction = limit / torch.cuda.get_device_properties(device).total_memory
    if before <= fraction:
        yield
        return
    if torch.cuda.memory_reserved(device) > limit:  # the allocator looks at its limit only when it reserves more
        torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(fraction, device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


def releases(device: torch.device) -> int:
    """Count the times that an allocator has had to release its free memory to make room. Getting it back is slow."""
    if device.type == "cuda":
        return torch.cuda.memory_stats(device).get("num_alloc_retries", 0)
    return resident.trims
