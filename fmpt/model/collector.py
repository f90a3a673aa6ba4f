"""Takes gradients from a call's parameters as soon as autograd has made them, with as few hooks as will do.

A hook costs more than a small weight's whole update. So a small bucket has one, on the weight that backward should
reach last, and its gradients are taken together. Those of unit 0 have none, and are taken after backward.
"""

import functools
from collections.abc import Callable, Sequence

from torch import Tensor

from fmpt._compat import as_plain_tensors
from fmpt.errors import LossError
from fmpt.ops.operands import plain_memory
from fmpt.sharding.layout.layout import Bucket, Layout, ParamInfo

Take = Callable[[Sequence[ParamInfo], Sequence[Tensor]], None]  # gradients of one bucket, in its order


class Collector:
    """Hands on the gradients of `leaves`, which are the parameters of one call, by the index of their weight."""

    def __init__(self, layout: Layout, leaves: Sequence[Tensor]) -> None:
        self.layout = layout
        self._leaves = leaves
        self.hooked: set[int] = set()
        self._take: Take | None = None  # set for the length of a backward
        self._ahead: list[Bucket] = []  # the small buckets that this backward has yet to reach, the next one last

    def add_hooks(self) -> None:
        """Hook the first weight of each small bucket, and every weight of the other buckets that need hooks."""
        with as_plain_tensors():
            for bucket in self.layout.differentiated:
                if bucket.is_small:
                    self._hook(bucket.weights[0], functools.partial(self._reach, bucket))
                elif bucket.unit or bucket.axes:
                    self._hook_each(bucket.weights)

    def watch(self, weight: ParamInfo, full: Tensor, own_part: Callable[[Tensor], Tensor]) -> None:
        """Also pass on this rank's part of the gradients of `full`, which stands for `weight`."""
        full.register_post_accumulate_grad_hook(functools.partial(self._arrive, weight, own_part))

    def during(self, backward: Callable[[], None], take: Take) -> None:
        """Run `backward`, and give `take` every gradient that it makes."""
        self._take = take
        self._ahead = list(self.layout.small_buckets)
        backward()
        for bucket in reversed(self.layout.differentiated):
            self._collect(bucket)
        self._take = None

    def close(self) -> None:
        """Let go of the parameters after the call. The hooks refer back to this, and a cycle would keep them alive."""
        self._take = None
        self._leaves = ()

    def _hook(self, weight: ParamInfo, hook: Callable[[Tensor], None]) -> None:
        self.hooked.add(weight.index)
        self._leaves[weight.index].register_post_accumulate_grad_hook(hook)

    def _hook_each(self, weights: Sequence[ParamInfo]) -> None:
        for weight in weights:
            if weight.index not in self.hooked and self._leaves[weight.index].requires_grad:
                self._hook(weight, functools.partial(self._arrive, weight, None))

    def _reach(self, bucket: Bucket, leaf: Tensor) -> None:
        """Backward has come to a bucket's first weight. Any weight behind it that is late gets a hook of its own."""
        passed = []
        while self._ahead and self._ahead[-1].unit > bucket.unit:
            passed.append(self._ahead.pop())
        for each in [*passed, bucket]:
            late = self._collect(each)
            if late:
                self._hook_each(late)
        if self._ahead and self._ahead[-1] is bucket:
            self._ahead.pop()

    def _collect(self, bucket: Bucket) -> list[ParamInfo]:
        """Pass on the bucket's gradients. Gives the weights that have none."""
        take = self._require_backward()
        weights = []
        grads = []
        late = []
        with as_plain_tensors():
            for weight in bucket.weights:
                leaf = self._leaves[weight.index]
                grad = leaf.grad
                if grad is None:
                    late.append(weight)
                    continue
                leaf.grad = None
                weights.append(weight)
                grads.append(plain_memory(grad))
        if weights:
            take(weights, grads)
        return late

    def _arrive(self, weight: ParamInfo, own_part: Callable[[Tensor], Tensor] | None, leaf: Tensor) -> None:
        take = self._require_backward()
        with as_plain_tensors():
            grad = leaf.grad
            leaf.grad = None
        if grad is None:
            return
        grad = plain_memory(grad)
        if own_part is not None:
            grad = own_part(grad)
        take([weight], [grad])

    def _require_backward(self) -> Take:
        if self._take is None:
            raise called_backward()
        return self._take


def called_backward() -> LossError:
    """Make the error for a loss that has run a backward of its own."""
    return LossError("loss_fn called backward(). Return the loss instead: the step differentiates it.")
