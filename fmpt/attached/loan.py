"""Takes a model's weights out of it, serves reads and writes of them from the state, and gives them back."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fmpt._compat import as_plain_tensors, own_buffers, version
from fmpt.attached import lent
from fmpt.attached.lent import Lent
from fmpt.checkpoint.whole import Wholes
from fmpt.errors import ModelError
from fmpt.integrations.bitsandbytes import Quantized
from fmpt.model.index import ModelIndex
from fmpt.model.own import Home
from fmpt.runtime.interrupts import uninterrupted
from fmpt.sharding.layout import HOST
from fmpt.state import State, layout_of, template_of

_GATHERED = (
    "`with attached.whole_weights():`. That is trainer.strategy.attached in Lightning, and else trainer.attached."
)


class Loan:
    """`current` gives the newest state."""

    def __init__(self, home: Home, current: Callable[[], State], may_write: bool) -> None:
        self.home, self._current, self._may_write = home, current, may_write
        self.exact: dict[str, Tensor] = {}  # the frozen weights that the state holds only rounded
        self.gathered: dict[str, Tensor] = {}  # whole weights, for the length of a save
        self._handed_out: dict[str, Tensor] = {}  # by `state_dict()`, since the state was last used
        self._edited: dict[str, Tensor] = {}  # for the length of an operator
        state, layout = current(), layout_of(current())
        with home.as_ordinary():
            index = ModelIndex(home.model)
            weights = {weight.name: index.weights[weight.name] for weight in layout.weights}
            self.parameters: dict[str, Any] = {
                n: each for n, each in weights.items() if not isinstance(each, Quantized)
            }
            self._buffer_slots = list(index.buffer_slots())
            self._buffer_dtypes = [slot.tensor.dtype for slot in self._buffer_slots]
            self.keep_exact({name: each for name, each in self.parameters.items() if not each.is_meta})
            for parameter in self.parameters.values():
                lent.hollow_out(parameter, layout.device)
            self.put_buffers(state.buffers)
        home.model.to(layout.device)
        for name in weights.keys() - self.parameters.keys():  # a 4-bit layer's own codes wait in host memory
            codes = home.model.get_parameter(name)
            codes.data = codes.data.to(HOST)
        for name, parameter in self.parameters.items():
            parameter.__class__, parameter.fmpt_name, parameter.fmpt_loan = Lent, name, self
        owners = {slot.module for slot in index.weight_slots()}
        self._hooks = [module.register_state_dict_post_hook(lent.fill_state_dict) for module in owners]

    @property
    def is_in_a_call(self) -> bool:
        return bool(self.home.bound)

    def asking_for_gradients(self) -> list[str]:
        with as_plain_tensors():
            return [name for name, parameter in self.parameters.items() if parameter.requires_grad]

    def keep_exact(self, weights: dict[str, Tensor]) -> None:
        layout = layout_of(self._current())
        for name, values in weights.items():
            bucket = layout.buckets[layout.named[name].bucket]
            if bucket.trainable or not values.numel():
                continue
            if bucket.codec or not torch.equal(values.to(bucket.dtype).to(values.dtype), values):
                self.exact[name] = lent.on_the_disk(values)

    def put_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        """As a state names them."""
        first_names = template_of(self._current()).first_names
        for slot in self._buffer_slots:
            own_buffers(slot.module)[slot.key] = buffers[first_names[slot.name]]

    def stand_in(self, parameter: Lent) -> Tensor:
        if self.is_in_a_call:
            return self.home.bound[parameter.fmpt_name]
        return lent.writable(parameter)

    def values(self, parameter: Lent) -> Tensor:
        """Perhaps a view of the state."""
        values = self._at_hand(parameter.fmpt_name)
        if values is None:
            raise ModelError(
                f"{parameter.fmpt_name} was used between steps, and this rank holds only a part of it. Use it in a "
                f"training or validation step, or on all ranks inside {_GATHERED}"
            )
        return values.to(parameter.device, parameter.dtype)

    def to_save(self, parameter: Lent) -> Tensor | None:
        """Tied names get one tensor, and what will change is copied. What is in host memory stays there, to fit."""
        state, name = self._current(), parameter.fmpt_name
        if name not in self._handed_out and (values := self._at_hand(name)) is not None:
            will_change = name not in self.gathered and layout_of(state).named[name].index < len(state.master)
            with torch.inference_mode(False):  # `data` counts its own writes, which `take_in_writes` looks for
                self._handed_out[name] = values.to(parameter.dtype, copy=will_change).data
        return self._handed_out.get(name)

    def take_in_writes(self) -> None:
        """In plain PyTorch, a write to a tensor of `state_dict()` is one to the weight. Moving averages use that."""
        handed_out, self._handed_out = self._handed_out, {}
        for name, values in handed_out.items():
            if version(values):
                self._require_unrounded(name)
                self.write(name, values)

    @contextlib.contextmanager
    def editing(self, parameter: Lent) -> Iterator[None]:
        """Inside, `values` gives a copy to write to, which then becomes the weight."""
        name = parameter.fmpt_name
        if name in self._edited:  # an operator writes to two views of it
            yield
            return
        values = self.values(parameter).clone()
        self._require_unrounded(name)
        self._edited[name] = values
        try:
            yield
        finally:
            del self._edited[name]
        self.write(name, values)

    @uninterrupted
    def write(self, name: str, whole: Tensor) -> None:
        """Into this rank's part of the state, in place. It needs no other rank."""
        if not self._may_write:
            raise ModelError(f"{name} was written, and donate=False promises that no state changes. Leave that out.")
        state, weight = self._current(), layout_of(self._current()).named[name]
        state.params.fill(weight, whole.__getitem__)
        if weight.index < len(state.master):
            state.master.fill(weight, whole.__getitem__)
        elif name in self.exact:
            self.exact[name].copy_(whole)
        else:
            self.keep_exact({name: whole})
        if name in self.gathered:
            self.gathered[name] = whole.to(HOST)
        if name in self._handed_out:
            self._handed_out[name].data.copy_(whole)

    def _require_unrounded(self, name: str) -> None:
        layout = layout_of(self._current())
        bucket = layout.buckets[layout.named[name].bucket]
        is_rounded = bucket.dtype.itemsize < self.parameters[name].itemsize
        if is_rounded and bucket.trainable and "master" in layout.sharded and name not in self.gathered:
            raise ModelError(
                f"{name} was changed between steps, and this rank has the whole of it only in 16 bits. Change it on "
                f"all ranks inside {_GATHERED}"
            )

    def _at_hand(self, name: str) -> Tensor | None:
        for found in (self._edited, self._handed_out, self.gathered, self.exact):
            if name in found:
                return found[name]
        state = self._current()
        layout, weight = layout_of(state), layout_of(state).named[name]
        if weight.split or "params" in layout.sharded:
            return None
        has_master = weight.index < len(state.master) and "master" not in layout.sharded
        return (state.master if has_master else state.params)[name]

    def wholes(self, names: Iterable[str]) -> dict[str, Tensor]:
        """In host memory, each in its parameter's dtype. Collective."""
        state = self._current()
        everyones = layout_of(state).mesh.world.share(list(self.exact))
        kept_by_all: Collection[str] = set.intersection(*map(set, everyones))
        reader, found = Wholes(state, torch.float32), {}
        for name in names:
            values = self.exact[name] if name in kept_by_all else reader.read([name])[name]
            found[name] = values.to(self.parameters[name].dtype)
        return found

    @contextlib.contextmanager
    def gathering(self, names: Collection[str]) -> Iterator[None]:
        self.gathered = self.wholes(names) if names else {}
        try:
            yield
            self.take_in_writes()
        finally:
            self.gathered, self._handed_out = {}, {}

    def give_back(self) -> None:
        """Leaves the whole model in host memory. Collective."""
        for name, values in self.wholes(self.parameters).items():
            parameter = self.parameters[name]
            parameter.__class__ = nn.Parameter
            del parameter.fmpt_name, parameter.fmpt_loan
            parameter.data = values
        for slot, dtype in zip(self._buffer_slots, self._buffer_dtypes, strict=True):
            if (buffer := own_buffers(slot.module).get(slot.key)) is not None:
                own_buffers(slot.module)[slot.key] = buffer.to(dtype)
        for hook in self._hooks:
            hook.remove()
        self.home.model.to(HOST)
