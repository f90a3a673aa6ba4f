"""Serves reads and writes of an attached model's parameters from the state that holds their values.

Until they are restored, the parameters are the same objects, with their shapes and without memory.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fmpt._compat import as_plain_tensors, own_buffers, own_parameters, version
from fmpt.attached.parameters import AttachedParameter
from fmpt.attached.views import Writable, writable
from fmpt.checkpoint.whole import FullTensors
from fmpt.errors import ModelError
from fmpt.model.bitsandbytes import Quantized
from fmpt.model.index import ModelIndex
from fmpt.runtime.interrupts import uninterrupted
from fmpt.sharding.layout import originals
from fmpt.sharding.layout.layout import HOST
from fmpt.state import layout_of, static_of, template_of

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder

_GATHERED = (
    "`with attached.whole_weights():`. That is trainer.strategy.attached in Lightning, and else trainer.attached."
)


class AttachedWeights:
    """Turns a model's parameters into proxies for a state's weights, and back."""

    def __init__(self, holder: "Holder") -> None:
        self.holder = holder
        self.live = live = holder.live
        self._current = current = lambda: holder.stored
        self._may_write = holder.keywords["donate"]
        self.exact: dict[str, Tensor] = {}  # the frozen weights that the state holds only rounded
        self.gathered: dict[str, Tensor] = {}  # all-gathered weights, for the length of a save
        self._handed_out: dict[str, Tensor] = {}  # by `state_dict()`, since the state was last used
        self._edited: dict[str, Tensor] = {}  # for the length of an operator
        state = current()
        layout = layout_of(state)
        with live.as_ordinary():
            index = ModelIndex(live.model)
            weights = {weight.name: index.weights[weight.name] for weight in layout.weights}
            self.parameters: dict[str, Any] = {}
            for name, parameter in weights.items():
                if not isinstance(parameter, Quantized):
                    self.parameters[name] = parameter
            self._buffer_refs = list(index.buffer_refs())
            self._buffer_dtypes = [ref.tensor.dtype for ref in self._buffer_refs]
            self.keep_exact({name: each for name, each in self.parameters.items() if not each.is_meta})
            for parameter in self.parameters.values():
                _free_storage(parameter, layout.device)
            self.put_buffers(state.buffers)
        live.model.to(layout.device)
        for name in weights.keys() - self.parameters.keys():  # a 4-bit layer's own codes wait in host memory
            codes = live.model.get_parameter(name)
            codes.data = codes.data.to(HOST)
        for name, parameter in self.parameters.items():
            parameter.__class__ = AttachedParameter
            parameter.fmpt_name = name
            parameter.fmpt_holder = holder
        owners = {ref.module for ref in index.weight_refs()}
        self._hooks = [module.register_state_dict_post_hook(_fill_state_dict) for module in owners]

    def asking_for_gradients(self) -> list[str]:
        """Name the parameters whose `requires_grad` is set."""
        with as_plain_tensors():
            return [name for name, parameter in self.parameters.items() if parameter.requires_grad]

    def keep_exact(self, weights: dict[str, Tensor]) -> None:
        """Keep on disk the exact values of those frozen `weights` that the state holds only rounded."""
        layout = layout_of(self._current())
        for name, values in weights.items():
            bucket = layout.buckets[layout.named[name].bucket]
            self.exact.pop(name, None)
            if bucket.trainable or not values.numel():
                continue
            if bucket.codec or not torch.equal(values.to(bucket.dtype).to(values.dtype), values):
                self.exact[name] = self._on_disk(name, values)

    def _on_disk(self, name: str, values: Tensor) -> Tensor:
        """The state's own file serves, if it has the whole weight."""
        original = static_of(self._current()).originals.get(name)
        if original is not None and original.part is not None and len(original.part) == values.numel():
            whole = original.part.view(values.shape)
            if torch.equal(whole.to(values), values):
                return whole
        return originals.on_disk(values)

    def put_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        """Put `buffers`, under the names that a state gives them, into the model's modules."""
        first_names = template_of(self._current()).first_names
        for ref in self._buffer_refs:
            own_buffers(ref.module)[ref.key] = buffers[first_names[ref.name]]

    def view(self, name: str) -> Tensor:
        """Give a tensor without a graph through which the weight `name` is read and written."""
        return writable(self.parameters[name])

    def overwrite(self, name: str, other: Tensor) -> None:
        """Serve `weight.copy_(other)`. This needs none of the old values, so it works in every layout."""
        parameter = self.parameters[name]
        values = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
        with torch.no_grad():
            self.write(name, values.copy_(other))

    def assign(self, name: str, data: Any) -> None:
        """Serve `weight.data = data`. `Module.to` assigns a weight to itself, and so does `weight.data *= 2`."""
        parameter = self.parameters[name]
        is_own_view = type(data) is Writable and data.parameter is parameter
        if data is parameter or (is_own_view and data.shape == parameter.shape and data.is_contiguous()):
            return
        raise ModelError(
            f"{name} was given other memory, as by `.data =` or a cast, while fmpt holds its values. "
            "Write new values with copy_, between steps."
        )

    def values(self, parameter: "AttachedParameter") -> Tensor:
        """Give a parameter's full values between steps, perhaps as a view of the state."""
        values = self._at_hand(parameter.fmpt_name)
        if values is None:
            raise ModelError(
                f"{parameter.fmpt_name} was used between steps, and this rank holds only a part of it. Use it in a "
                f"training or validation step, or on all ranks inside {_GATHERED}"
            )
        return values.to(parameter.device, parameter.dtype)

    def to_save(self, parameter: "AttachedParameter") -> Tensor | None:
        """Give a parameter's values for `state_dict()`, or None if this rank has only a part of them.

        Tied names get one tensor, and what will change is copied. What is in host memory stays there, to fit.
        """
        state = self._current()
        name = parameter.fmpt_name
        if name in self._handed_out:
            return self._handed_out[name]
        values = self._at_hand(name)
        if values is None:
            return None
        is_trained = layout_of(state).named[name].index < len(state.master)
        will_change = is_trained and name not in self.gathered
        with torch.inference_mode(False):  # `data` counts its own writes, which `take_in_writes` looks for
            self._handed_out[name] = values.to(parameter.dtype, copy=will_change).data
        return self._handed_out[name]

    def take_in_writes(self) -> None:
        """Copy into the state what has been written to the tensors that `state_dict()` gave.

        In plain PyTorch, a write to such a tensor is one to the weight. Moving averages use that.
        """
        handed_out = self._handed_out
        self._handed_out = {}
        for name, values in handed_out.items():
            if version(values):
                self._require_unrounded(name)
                self.write(name, values)

    @contextlib.contextmanager
    def editing(self, parameter: "AttachedParameter") -> Iterator[None]:
        """Give a scope in which `values` gives a copy to write to, which then becomes the weight."""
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
    def write(self, name: str, values: Tensor) -> None:
        """Write a weight's full `values` into this rank's part of the state, in place. It needs no other rank."""
        if not self._may_write:
            raise ModelError(f"{name} was written, and donate=False promises that no state changes. Leave that out.")
        state = self._current()
        weight = layout_of(state).named[name]
        state.params.fill(weight, values.__getitem__)
        if weight.index < len(state.master):
            state.master.fill(weight, values.__getitem__)
        else:
            static_of(state).originals[name] = originals.of_whole(layout_of(state), weight, values)
            self.keep_exact({name: values})
        if name in self.gathered:
            self.gathered[name] = values.to(HOST)
        if name in self._handed_out:
            self._handed_out[name].data.copy_(values)
        self.holder.weights_changed()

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
        layout = layout_of(state)
        weight = layout.named[name]
        if weight.split or "params" in layout.sharded:
            return None
        if weight.index < len(state.master) and "master" not in layout.sharded:
            return state.master[name]
        return state.params[name]

    def full_tensors(self, names: Iterable[str]) -> dict[str, Tensor]:
        """All-gather the weights `names` into host memory, each in its parameter's dtype. Collective."""
        state = self._current()
        everyones = layout_of(state).mesh.world.all_gather_object(list(self.exact))
        kept_by_all: Collection[str] = set.intersection(*map(set, everyones))
        reader = FullTensors(state, torch.float32)
        found = {}
        for name in names:
            if name in kept_by_all:
                values = self.exact[name]
            else:
                values = reader.read([name])[name]
            found[name] = values.to(self.parameters[name].dtype)
        return found

    @contextlib.contextmanager
    def gathering(self, names: Collection[str]) -> Iterator[None]:
        """Keep the weights `names` all-gathered for the length of the scope. Collective."""
        self.gathered = self.full_tensors(names) if names else {}
        try:
            yield
            self.take_in_writes()
        finally:
            self.gathered = {}
            self._handed_out = {}

    def restore(self) -> None:
        """Make the proxies ordinary parameters again. This leaves the whole model in host memory. Collective."""
        for name, values in self.full_tensors(self.parameters).items():
            parameter = self.parameters[name]
            parameter.__class__ = nn.Parameter
            del parameter.fmpt_name, parameter.fmpt_holder
            parameter.data = values.clone() if name in self.exact else values  # which a state may share
        for ref, dtype in zip(self._buffer_refs, self._buffer_dtypes, strict=True):
            buffer = own_buffers(ref.module).get(ref.key)
            if buffer is not None:
                own_buffers(ref.module)[ref.key] = buffer.to(dtype)
        for hook in self._hooks:
            hook.remove()
        self.live.model.to(HOST)


def _free_storage(parameter: nn.Parameter, device: torch.device) -> None:
    nothing = torch.zeros((), dtype=parameter.dtype, device=device).expand(parameter.shape)
    parameter.grad = None
    if parameter.is_meta:  # whose data cannot be set
        other = nn.Parameter(nothing, parameter.requires_grad)
        vars(other).update(vars(parameter))
        torch.utils.swap_tensors(parameter, other)
    else:
        parameter.data = nothing


def _fill_state_dict(module: nn.Module, found: dict[str, Any], prefix: str, metadata: object) -> None:
    """Replace proxies by values, so that `state_dict()` and what is built on it give tensors that can be saved."""
    for key, weight in own_parameters(module).items():
        if type(weight) is not AttachedParameter or prefix + key not in found:
            continue
        values = weight.fmpt_holder.weights.to_save(weight)
        if values is not None:
            found[prefix + key] = values
