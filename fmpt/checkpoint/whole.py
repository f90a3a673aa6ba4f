"""`fmpt.state_dict`: a state's whole weights, whatever its layout."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from fmpt.errors import invalid, listing, require_flag
from fmpt.runtime.interrupts import uninterrupted
from fmpt.sharding.comm.group import ALONE
from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout.layout import HOST, dtype_name
from fmpt.state import State, conformed, layout_of, require_state, template_of


@uninterrupted
def state_dict(state: State, frozen: bool = True, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """Give whole weights and buffers on the CPU, under the model's own names, each owning its memory.

    `frozen=False` gives only the weights that are trained. Buffers keep their dtype. Collective if the state is
    sharded or split; otherwise any one rank may call it.
    """
    layout = layout_of(require_state(state, "fmpt.state_dict"))
    group = layout.mesh.world if layout.is_spread else ALONE
    with Vote(group, "fmpt.state_dict") as vote:
        state = conformed(state)
        require_flag("frozen", frozen)
        check_dtype(dtype)
        vote.same = f"frozen={frozen}"
    template = template_of(state)
    names = [entry.name for entry in template.specs if entry.trainable]
    if frozen:
        names = [name for name in template.index.tensors if name not in template.transient]
        remedy = "To leave them alone, write model.load_state_dict(fmpt.state_dict(state, frozen=False), strict=False)."
        warn_if_rounded(state, names, dtype, remedy)
    found = FullTensors(state, dtype).read(names)
    for name in names:
        if template.first_names[name] != name:  # tied to an earlier name
            found[name] = found[name].clone()
    return found


def check_dtype(dtype: object) -> None:
    """Raise unless `dtype` is a floating-point one."""
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise invalid("dtype", dtype, "a floating-point torch dtype, such as torch.bfloat16")


def warn_if_rounded(state: State, names: Iterable[str], dtype: torch.dtype, remedy: str) -> None:
    """Warn of those among `names` that are frozen, and held with less precision than they came with.

    A frozen weight is held once, in its compute dtype. Asking for that dtype is asking for the rounding.
    """
    layout = layout_of(state)
    template = template_of(state)
    rounded = {}
    came_quantized = {entry.name for entry in template.specs if entry.quantized}
    for name in names:
        if name not in layout.named:
            continue
        bucket = layout.buckets[layout.named[name].bucket]
        if bucket.trainable or name in came_quantized:
            continue
        if bucket.codec:
            rounded[name] = bucket.codec.name
        elif bucket.dtype not in (torch.float32, dtype, template.dtypes[name]):
            rounded[name] = dtype_name(bucket.dtype)
    if rounded:
        held = " and ".join(sorted(set(rounded.values())))
        warnings.warn(
            f"The frozen weights {listing(rounded, 3)} are held in {held}, so they come back rounded. {remedy}",
            stacklevel=4,
        )


class FullTensors:
    """Reads whole tensors into host memory. Collective: all ranks read the same names in the same order."""

    def __init__(self, state: State, dtype: torch.dtype) -> None:
        self.state = state
        self.dtype = dtype
        self.layout = layout_of(state)
        self._first_names = template_of(state).first_names
        self._last: dict[str, Tensor] = {}  # the bucket that was all-gathered last, in which the next read may go on

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Give a copy of each weight or buffer in `names`. Tied names share one tensor."""
        first_names = {name: self._first_names[name] for name in names}
        found = {}
        for name in sorted(dict.fromkeys(first_names.values()), key=self._index):
            if name in self.state.buffers:
                found[name] = self.state.buffers[name].to(HOST, copy=True)
                continue
            full = self._weight(name)
            dtype = self.dtype if full.is_floating_point() else full.dtype
            found[name] = full.to(HOST, dtype, copy=True)
        return {name: found[first] for name, first in first_names.items()}

    def _index(self, name: str) -> int:
        return self.layout.named[name].index if name in self.layout.named else 0

    def _weight(self, name: str) -> Tensor:
        if name not in self._last:
            bucket = self.layout.buckets[self.layout.named[name].bucket]
            source = self.state.master if bucket.trainable else self.state.params
            self._last = {}  # first, so that two are never held
            self._last = {weight.name: full for weight, full in source.full_tensors(bucket)}
        return self._last[name]
