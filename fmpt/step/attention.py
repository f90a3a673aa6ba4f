"""Keeps attention away from cuDNN where microbatches change their shape in every step.

From sm_90 on, torch prefers cuDNN's attention, which builds a plan for each new shape. That takes up to a second.
"""

import contextlib
from collections.abc import Iterator

import torch

from fmpt.runtime.scopes import ProcessWide


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """The memory-efficient kernel takes over, which accepts any mask. A user who has turned that off keeps cuDNN."""
    flags = torch.backends.cuda
    before = flags.cudnn_sdp_enabled()
    flags.enable_cudnn_sdp(before and not flags.mem_efficient_sdp_enabled())
    try:
        yield
    finally:
        flags.enable_cudnn_sdp(before)


for_any_shape = ProcessWide(_without_cudnn)
