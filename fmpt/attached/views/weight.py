"""One weight of an attached model, as a value that views read and write."""

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fmpt.attached.views.part import Part
from fmpt.attached.views.value import Spread
from fmpt.errors import ModelError
from fmpt.runtime.interrupts import uninterrupted
from fmpt.sharding.layout import originals
from fmpt.sharding.layout.layout import HOST, Bucket
from fmpt.state import layout_of, static_of

if TYPE_CHECKING:
    from fmpt.attached.weights import AttachedWeights


class Weight(Spread):
    """One of the model's weights."""

    def __init__(self, weights: "AttachedWeights", name: str) -> None:
        self.weights = weights
        self.name = name
        holder = weights.holder
        super().__init__(holder, name, weights.dtypes[name], functools.partial(_part, weights, name))

    @property
    def bucket(self) -> Bucket:
        """The bucket that it is in now."""
        return layout_of(self.holder.stored).bucket_of(self.name)

    def compute_part(self) -> Part:
        """Give this rank's part of the compute weights."""
        return Part.of(self.holder.stored.params, self.name)

    def at_hand(self) -> Tensor | None:
        """Give the exact values as they are held, if every rank holds them."""
        self.weights.take_in_write(self.name)
        if self.name in self.weights.gathered:
            return self.weights.gathered[self.name]
        if self.name in self.weights.exact:
            return self.weights.exact[self.name]
        values = super().at_hand()
        if values is None and not self._is_rounded():
            return self._compute_weights()
        return values

    def alone(self) -> Tensor | None:
        """Give values for a read that does without the other ranks, or None if it needs them.

        At levels 1 and 2 under `amp`, a read on all ranks gets the masters, and any other the compute weights.
        """
        values = self.at_hand()
        if values is not None or not self.compute_part().is_whole:
            return values
        if self.weights.attendance.do_all_come(self.mesh.world, self.name):
            return None
        return self._compute_weights()

    def exact_or_rounded(self) -> tuple[Tensor, bool]:
        """Do as `read` does, and tell whether that has rounded the values."""
        values = self.alone()
        if values is None:
            return self.whole(), False
        return values, self.at_hand() is None

    def exact_part(self) -> Part | None:
        """Give this rank's part, unless it is frozen and the state rounds it."""
        if not self.bucket.trainable and self._is_rounded():
            return None
        return self.part()

    def part_to_change(self) -> Part | None:
        """Give this rank's part, unless a rank also holds the weight in another form that must follow."""
        if self.name in self.weights.gathered or self.bucket.codec:
            return None
        if self.bucket.trainable and layout_of(self.holder.stored).gathers_new_weights:
            return None
        return self.exact_part()

    def before_a_write(self) -> None:
        """Make it safe to change this rank's part in place, or raise."""
        if not self.holder.keywords["donate"]:
            raise ModelError(
                f"{self.name} was written, and donate=False promises that no state changes. Leave that out."
            )
        self.holder.before_a_write()

    @uninterrupted
    def write_part(self, values: Tensor) -> None:
        """Take new values for this rank's part."""
        if self.bucket.trainable and not layout_of(self.holder.stored).master_is_view(self.bucket):
            self.compute_part().write(values)
        super().write_part(values)
        self.holder.weights_changed(self.name)
        self.update_aliases()

    @uninterrupted
    def write(self, whole: Tensor) -> None:
        """Write the whole values into this rank's part of the state, in place. It needs no other rank."""
        self.before_a_write()
        weights = self.weights
        state = self.holder.stored
        layout = layout_of(state)
        weight = layout.named[self.name]
        if self.bucket.trainable:
            self._write_trained(whole)
        else:
            state.params.fill(weight, whole.__getitem__)
            static_of(state).originals[self.name] = originals.of_whole(layout, weight, whole)
        if self.bucket.codec:
            whole = self.bucket.codec.round_trip(whole.to(self.device)).to(self.dtype)
        elif not self.bucket.trainable and self._is_rounded() and whole.numel():
            weights.keep_exact(self.name, whole)
        if self.name in weights.gathered:
            weights.gathered[self.name] = whole.to(HOST)
        weights.aliases.follow(self.name, whole)
        self.note_whole(whole)
        self.holder.weights_changed(self.name)

    def lend(self, tensor: Tensor, memory: Tensor) -> None:
        """Have `tensor` follow the weight."""
        self.weights.aliases.add(self.name, memory, tensor)

    def update_aliases(self) -> None:
        """Give the tensors that stand for this weight its values."""
        aliases = self.weights.aliases
        if self.name not in aliases:
            return
        is_needed = aliases.has_any(self.name)
        if not self.compute_part().is_whole and self.at_hand() is None:  # all ranks have had one, and must agree
            with self.holder.meeting(f"a look for tensors that share the memory of {self.name}") as vote:
                vote.submit(is_needed=is_needed)
            is_needed = vote.result.any("is_needed")
        if is_needed:
            aliases.follow(self.name, *self.exact_or_rounded())
        else:
            aliases.forget(self.name)

    def _write_trained(self, whole: Tensor) -> None:
        master = self.part()
        values = master.cut(whole)
        if self.dtype.itemsize < 4:  # where a 16-bit parameter has not changed, its master keeps the further bits
            old = master.read()
            values = values.to(old.device)
            values = torch.where(old.to(self.dtype) == values, old, values)
        compute = self.compute_part()
        compute.write(compute.cut(whole))
        master.write(values)

    def _is_rounded(self) -> bool:
        """Whether its compute weights lack bits that the parameter has. Those in 4 bits count as the weight."""
        bucket = self.bucket
        if bucket.codec or (bucket.trainable and bucket.dtype == torch.float32):
            return False
        return torch.promote_types(bucket.dtype, self.dtype) != bucket.dtype

    def _compute_weights(self) -> Tensor | None:
        part = self.compute_part()
        if part.is_whole:
            return part.read().view(self.shape)
        return None


def _part(weights: "AttachedWeights", name: str) -> Part:
    weights.take_in_write(name)
    state = weights.holder.stored
    if layout_of(state).named[name].index < len(state.master):
        return Part.of(state.master, name)
    return Part.of(state.params, name)
