"""Finds the documents in a call's rows, on the host, from its positions, its mask and its offsets."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fmpt._compat import outside_function_modes
from fmpt.model.huggingface import packed as names
from fmpt.runtime.rows.tokens import OFFSETS
from fmpt.transforms.packing.arguments import Arguments

_AXES_OF_AN_IMAGE = 3  # M-RoPE's time, height and width. Where there are four, the first counts the tokens.


@dataclass(frozen=True)
class Documents:
    """Packed rows. Each array is rows x length."""

    is_real: np.ndarray  # False where the mask says padding
    starts: np.ndarray  # True at each document's first token
    positions: np.ndarray | None  # along the first axis
    by_offsets: np.ndarray | None  # the starts that `cu_seq_lens` or `seq_idx` give
    is_filler: np.ndarray  # a run of one position at a row's end: padding that no mask tells of

    @property
    def has_padding(self) -> bool:
        """Whether the mask hides any token."""
        return not self.is_real.all()

    @property
    def begin_alike(self) -> bool:
        """Whether all documents begin at one position, so that none is the rest of a longer one."""
        return self.positions is None or len(np.unique(self.positions[self.starts])) == 1

    def show_without_a_mask(self) -> bool:
        """Tell whether a model would find these very documents by itself, if padding had position 0.

        It would take the offsets, or begin a document wherever a position is not the last one plus 1.
        """
        if self.by_offsets is not None and (self.has_padding or (self.by_offsets != self.starts).any()):
            return False
        if self.positions is None:
            return self.by_offsets is not None
        breaks = np.ones_like(self.starts)
        breaks[:, 1:] = np.diff(self.positions * self.is_real) != 1
        has_the_same_starts = (breaks == self.starts)[self.is_real & ~self.is_filler].all()
        return bool(has_the_same_starts and breaks[~self.is_real].all())

    def are_segments(self, arguments: Arguments) -> bool:
        """Tell whether only the positions restart, and each time the kind of segment changes, as in a pair of texts."""
        if self.by_offsets is not None:
            return False
        restarts = self.starts & (self.starts.cumsum(1) > 1)
        for name in arguments.by_token().keys() & names.SEGMENTS:
            segments = _on_the_host(arguments.get(name))
            if segments.ndim == 2 and (np.diff(segments) != 0)[restarts[:, 1:]].all():
                return True
        return False


def find_documents(arguments: Arguments) -> Documents | None:
    """Find the documents of a call. None if no row has more than one."""
    axes = _axes(arguments)
    by_offsets = _starts_by_offsets(arguments)
    if axes is None and by_offsets is None:
        return None
    is_real = np.ones(arguments.shape, bool)
    mask = arguments.get(names.MASK)
    if mask is not None:  # a longer one begins with the cached tokens
        is_real = np.broadcast_to(_on_the_host(mask)[:, -is_real.shape[1] :] != 0, is_real.shape)

    starts = is_real & (is_real.cumsum(1) == 1)
    is_filler = np.zeros_like(starts)
    for row, real in enumerate(is_real):
        places = np.flatnonzero(real)
        if by_offsets is not None:
            starts[row, places[1:]] |= np.diff(by_offsets[row].cumsum()[places]) != 0
        if axes is not None and len(places) > 1:
            starts[row, places[1:]] |= _restarts(axes[:, row, places])
            if by_offsets is None and real[-1]:
                is_filler[row, places] = _filler(axes[:, row, places])

    starts &= ~is_filler
    if starts.sum(1).max() < 2:
        return None
    starts |= is_filler & (is_filler.cumsum(1) == 1)
    positions = None if axes is None else axes[0]
    return Documents(is_real, starts, positions, by_offsets, is_filler)


def _axes(arguments: Arguments) -> np.ndarray | None:
    """Read the positions as axes x rows x length. One axis is left, unless images have moved them apart."""
    positions = arguments.get(names.POSITIONS)
    rows, length = arguments.shape
    if not isinstance(positions, Tensor):
        return None
    is_plain = positions.shape in [(length,), (1, length), (rows, length)]
    is_mrope = positions.shape[1:] in [(1, length), (rows, length)] and positions.shape[0] in (3, 4)
    if not is_plain and not is_mrope:
        return None
    axes = _on_the_host(positions)
    if is_plain:
        axes = axes.reshape(1, -1, length)
    if len(axes) != _AXES_OF_AN_IMAGE or (axes == axes[0]).all():
        axes = axes[:1]
    return np.broadcast_to(axes, (len(axes), rows, length))


def _restarts(axes: np.ndarray) -> np.ndarray:
    """Tell for each token of a row but the first whether it begins a document.

    A position that stays is a restart only if it is the least: the patches of an image may share any other. With
    several axes, each may also fall within an image or after a video.
    """
    at_the_least = (axes[:, 1:] == axes.min()).all(0)
    if len(axes) > 1:
        return at_the_least
    return at_the_least | (np.diff(axes[0]) < 0)


def _filler(axes: np.ndarray) -> np.ndarray:
    """Mark the tokens at a row's end that have one position, if there are several and it does not count on."""
    is_like_the_last = (axes == axes[:, -1:]).all(0)
    run = np.logical_and.accumulate(is_like_the_last[::-1])[::-1].copy()
    first = int(run.argmax())
    if run.sum() < 2:
        run[:] = False
    elif first == 0 or (axes[:, first] > axes[:, first - 1]).any():  # it is the last real token
        run[first] = False
    return run


def _starts_by_offsets(arguments: Arguments) -> np.ndarray | None:
    """Mark where `cu_seq_lens` or `seq_idx` begin a document, if either is given for all the call's tokens."""
    rows, length = arguments.shape
    starts = np.zeros((rows, length), bool)
    starts[:, 0] = True
    for name in OFFSETS:
        if isinstance(arguments.get(name), Tensor | list):
            offsets = _on_the_host(arguments.get(name))
            if offsets.ndim == 1 and offsets.max(initial=0) == starts.size:
                starts.flat[offsets[offsets < starts.size]] = True
                return starts
    numbers = arguments.get(names.DOCUMENT_NUMBERS)
    if isinstance(numbers, Tensor) and numbers.shape == starts.shape:
        starts[:, 1:] = np.diff(_on_the_host(numbers)) != 0
        return starts
    return None


def _on_the_host(values: Tensor | list) -> np.ndarray:
    """Read values unseen by trial runs, which would take that for a part of the loss."""
    if isinstance(values, list):
        return np.array(values)
    with outside_function_modes():
        host = values.detach().cpu()
        if host.dtype == torch.bfloat16:  # NumPy lacks it
            host = host.float()
        return host.numpy()
