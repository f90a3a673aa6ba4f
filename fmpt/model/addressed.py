"""Learns which buckets a model's kernels copy without changing them, and refuses the changes that it finds on the way.

A call's weights are copied on write, and torch takes any request for a mutable address for a write. Triton's launcher,
CUDA's `grouped_mm` and compiled code all make one.
"""

from collections.abc import Hashable, Mapping
from typing import Any

from fmpt.runtime.lazy.seals import Seals
from fmpt.runtime.lazy.source import changed_in_place
from fmpt.runtime.scalars import HostCopy
from fmpt.sharding.layout.layout import ParamInfo


class Addressed:
    """What one working copy has learnt of its kernels, in training or else outside it.

    `buckets` are those that later calls need not copy. `readers` are pieces of code, such as compiled graphs, that
    have run in an earlier call and changed no weight. Those `on_trial` join them if this call changes none.
    """

    def __init__(self, training: bool) -> None:
        self.training = training
        self.buckets: set[int] = set()
        self.readers: set[Hashable] = set()
        self.on_trial: set[Hashable] = set()
        self.seals = Seals()

    def learn(self, copied: Mapping[ParamInfo, Any]) -> None:
        """Note the buckets that a call copied without changing them. In training, refuse any change.

        `copied` says of each weight that has left its memory whether its values have changed too. On a GPU this waits
        for the call. But a bucket that was only read is never copied again.
        """
        if not copied and not self.on_trial:
            return
        flags = HostCopy(list(copied.values())).numbers()
        changed = [weight for weight, flag in zip(copied, flags, strict=True) if flag]
        if changed and self.training:  # plain PyTorch would have kept the change
            raise changed_in_place(changed[0].name)
        if not changed:
            self.readers |= self.on_trial
        self.on_trial.clear()
        copied_buckets = {weight.bucket for weight in copied}
        changed_buckets = {weight.bucket for weight in changed}
        self.buckets |= copied_buckets - changed_buckets
