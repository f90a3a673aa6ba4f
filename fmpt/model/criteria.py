"""Brings to the GPU the modules that a loss uses besides its model. fmpt chose the device, so the user need not."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fmpt._compat import own_buffers, version
from fmpt.model.closures import modules_and_tensors
from fmpt.ops.copies import to_device
from fmpt.runtime.scopes import NOTHING, Scope


def criteria_on(device: torch.device, roots: Iterable[Any]) -> Scope:
    """Give a scope in which each module without weights that `roots` lead to has its buffers on `device`.

    Those are criteria such as `nn.CrossEntropyLoss(weight=...)`. Afterwards their buffers are where they were.
    """
    if device.type == "cpu":
        return NOTHING
    modules: list[nn.Module] = []
    for used in modules_and_tensors(roots):
        if isinstance(used, nn.Module) and next(used.parameters(), None) is None:
            modules += used.modules()
    return _with_buffers_on(device, dict.fromkeys(modules))


@contextlib.contextmanager
def _with_buffers_on(device: torch.device, modules: Iterable[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            for key, original in list(own_buffers(module).items()):
                if original is not None and original.is_cpu:
                    moved = to_device(original, device)
                    own_buffers(module)[key] = moved
                    stack.callback(_restore, module, key, original, moved, version(moved))
        yield


def _restore(module: nn.Module, key: str, original: Tensor, moved: Tensor, before: int) -> None:
    now = own_buffers(module)[key]
    if now is moved and version(now) == before:
        own_buffers(module)[key] = original
    elif now is not None:  # the criterion keeps statistics
        own_buffers(module)[key] = now.to(original.device)
