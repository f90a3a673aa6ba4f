"""`fmpt.state_dict`: a state's whole weights, whatever its layout."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fmpt.errors import invalid, require_flag
from fmpt.runtime.interrupts import uninterrupted
from fmpt.sharding.comm.group import ALONE
from fmpt.sharding.comm.vote import Vote
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import HOST, Bucket
from fmpt.sharding.layout.originals import FrozenWeights
from fmpt.state import State, conformed, frozen_of, layout_of, require_state, static_of, template_of


@uninterrupted
def state_dict(state: State, frozen: bool = True, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """Give whole weights and buffers on the CPU, under the model's own names, each owning its memory.

    Frozen weights are exact under `amp`, and dequantised under `quantize`. `frozen=False` leaves out those that are
    still as `step.init` took them from the model. Buffers keep their dtype. Collective if the state is sharded or
    split; otherwise any one rank may call it.
    """
    layout = layout_of(require_state(state, "fmpt.state_dict"))
    group = layout.mesh.world if layout.is_spread else ALONE
    with Vote(group, "fmpt.state_dict") as vote:
        state = conformed(state)
        require_flag("frozen", frozen)
        check_dtype(dtype)
        vote.same = f"frozen={frozen}"
    template = template_of(state)
    names = [name for name in template.index.tensors if name not in template.transient]
    if not frozen:
        kept = changed_weights(state) | state.buffers.keys()
        names = [name for name in names if template.first_names[name] in kept]
    found = FullTensors(state, dtype).read(names)
    for name in names:
        if template.first_names[name] != name:  # tied to an earlier name
            found[name] = found[name].clone()
    return found


def check_dtype(dtype: object) -> None:
    """Raise unless `dtype` is a floating-point one."""
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise invalid("dtype", dtype, "a floating-point torch dtype, such as torch.bfloat16")


def changed_weights(state: State, frozen: FrozenWeights | None = None) -> set[str]:
    """Name the weights that are trained, or are no longer as `step.init(model)` took them. Collective if spread."""
    frozen = frozen or frozen_of(state)
    given = static_of(state).given
    changed = set(state.master)
    for name, fingerprints in frozen.fingerprints().items():
        if fingerprints.exact != given.get(name):
            changed.add(name)
    return changed


class FullTensors:
    """Reads whole tensors into host memory. Collective: all ranks read the same names in the same order.

    Frozen weights are exact, but for those in 4 bits. These are dequantised, since the rest was trained to suit them.
    """

    def __init__(self, state: State, dtype: torch.dtype) -> None:
        self.state = state
        self.dtype = dtype
        self.layout = layout_of(state)
        self._frozen = frozen_of(state)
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
            bucket = self.layout.bucket_of(name)
            self._last = {}  # first, so that two are never held
            self._last = {weight.name: full for weight, full in self._source(bucket).full_tensors(bucket)}
        return self._last[name]

    def _source(self, bucket: Bucket) -> Flat | FrozenWeights:
        if bucket.trainable:
            return self.state.master
        if bucket.codec:
            return self.state.params
        return self._frozen
