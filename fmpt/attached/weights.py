"""Serves reads and writes of an attached model's parameters from the state that holds their values.

Until they are restored, the parameters are the same objects, with their shapes and without memory. A trained weight
reads as its master, a frozen one as its exact original, and one in 4 bits as the model computes with it.
"""

import contextlib
import operator
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from fmpt._compat import as_plain_tensors, own_buffers, own_parameters
from fmpt.attached.aliases import Aliases
from fmpt.attached.parameters import AttachedParameter
from fmpt.attached.views.attendance import Attendance
from fmpt.attached.views.tensor import StateView, require_same_form
from fmpt.attached.views.value import Plain
from fmpt.attached.views.weight import Weight
from fmpt.attached.views.writes import Writes
from fmpt.checkpoint.whole import FullTensors
from fmpt.errors import ModelError
from fmpt.model.bitsandbytes import Quantized
from fmpt.model.index import ModelIndex
from fmpt.runtime.interrupts import uninterrupted
from fmpt.sharding.layout import originals
from fmpt.sharding.layout.flat import Flat
from fmpt.sharding.layout.layout import HOST
from fmpt.state import layout_of, static_of, template_of

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder


class _Followed(NamedTuple):
    """The compute weights of a state, and its frozen buckets, which can be told apart after it has been donated."""

    params: Flat
    frozen: tuple[Any, ...]

    @classmethod
    def of(cls, params: Flat) -> "_Followed":
        return cls(params, params.stored[len(params.layout.trainable) :])


class AttachedWeights:
    """Turns a model's parameters into proxies for a state's weights, and back. Making one is collective."""

    def __init__(self, holder: "Holder") -> None:
        self.holder = holder
        self.live = live = holder.live
        self.exact: dict[str, Tensor] = {}  # the frozen weights that the state holds in fewer bits, whole and on disk
        self.gathered: dict[str, Tensor] = {}  # inside `whole_weights`
        self.writes = Writes(holder)
        self.aliases = Aliases()
        self.attendance = Attendance()
        self._borrowers: dict[str, Weight] = {}
        self._viewed: weakref.WeakValueDictionary[str, Weight] = weakref.WeakValueDictionary()
        state = holder.stored
        self._followed = _Followed.of(state.params)
        layout = layout_of(state)
        with live.as_ordinary():
            index = ModelIndex(live.model)
            weights = {weight.name: index.weights[weight.name] for weight in layout.weights}
            self.parameters: dict[str, Any] = {}
            for name, parameter in weights.items():
                if not isinstance(parameter, Quantized):
                    self.parameters[name] = parameter
            self.dtypes: dict[str, torch.dtype] = {name: parameter.dtype for name, parameter in self.parameters.items()}
            self._buffer_refs = list(index.buffer_refs())
            self._buffer_dtypes = [ref.tensor.dtype for ref in self._buffer_refs]
            self._keep_doubles()
            self._keep_originals()
            for parameter in self.parameters.values():
                _free_storage(parameter, layout.device)
            self._share_buffers(state.buffers)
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

    def put_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        """Copy `buffers`, named as in a state, into the model's own. Those that it has resized or removed stay so."""
        first_names = template_of(self.holder.stored).first_names
        for ref in self._buffer_refs:
            own = own_buffers(ref.module).get(ref.key)
            values = buffers[first_names[ref.name]]
            if own is None or own.shape != values.shape:
                continue
            if own.is_contiguous() and not own.is_inference():
                own.data.copy_(values)
            else:
                own_buffers(ref.module)[ref.key] = values

    def view(self, name: str) -> Tensor:
        """Give a tensor through which the weight `name` is read and written."""
        return StateView.of(self._weight(name))

    def is_on_the_device(self, name: str) -> bool:
        """Tell whether this rank's device has the exact values of the weight `name`, whole."""
        weight = self._weight(name)
        if weight.bucket.codec or layout_of(self.holder.stored).policy.offload:
            return False
        if name in self.exact:
            return not weight.is_spread and self.exact[name].device == weight.device
        part = weight.exact_part()
        return part is not None and part.is_whole

    def overwrite(self, name: str, values: Tensor) -> None:
        """Do as `weight.copy_(values)` does."""
        with torch.no_grad():
            self.view(name).copy_(values)

    def assign(self, name: str, data: Any) -> None:
        """Do as `weight.data = data` does, by copying. Earlier views keep the old values, and `data` follows."""
        parameter = self.parameters[name]
        require_same_form(name, parameter, data)
        old = self._viewed.get(name)
        is_own_view = isinstance(data, StateView) and data.value is old and data.covers_the_value
        if data is parameter or is_own_view:  # as after `Module.to`, or `weight.data *= 2`
            return
        self.take_in_write(name)
        self.aliases.forget(name)
        if old is not None:
            old.successor = old.snapshot()
            del self._viewed[name]
        self._borrowers.pop(name, None)
        self.overwrite(name, data)
        if type(data) is AttachedParameter:
            data = data.exact()
        if isinstance(data, StateView) and isinstance(data.value, Weight):
            data.value.weights.note_borrower(data.value.name, self._weight(name))
        elif type(data) in (Tensor, nn.Parameter) and data.is_contiguous():
            self.aliases.add(name, data, data)

    def note_borrower(self, name: str, borrower: Weight) -> None:
        """Note that another weight was given the `.data` of the weight `name`. A swap may follow."""
        self._borrowers[name] = borrower

    def to_save(self, name: str, found: Iterable[Any]) -> Tensor:
        """Give a weight's values for `state_dict()`, or a view if a rank has only a part of its compute weights.

        Tied names get the one tensor that `state_dict()` has `found` already. What will change is copied. What is in
        host memory stays there, to fit.
        """
        weight = self._weight(name)
        values = weight.at_hand()
        earlier = self.aliases.handed_out.get(name)
        if earlier is not None and (values is not None or any(tensor is earlier for tensor in found)):
            return earlier
        is_rounded = False
        if values is None and not weight.compute_part().is_whole:
            return StateView.of(weight)
        if values is None:
            values, is_rounded = weight.exact_or_rounded()
        will_change = weight.bucket.trainable and name not in self.gathered
        with torch.inference_mode(False):  # `data` counts its own writes, which `take_in_writes` looks for
            converted = values.to(weight.dtype, copy=will_change or values.is_inference())
            tensor = converted.data
        self.aliases.hand_out(name, tensor, is_rounded, is_a_copy=converted is not values)
        return tensor

    def take_in_writes(self) -> None:
        """Copy into the state what has been written to the tensors that `state_dict()` gave.

        In plain PyTorch, a write to such a tensor is one to the weight. Moving averages use that.
        """
        for name in self.aliases.names():
            self.take_in_write(name)
        self.aliases.let_go()

    def take_in_write(self, name: str) -> None:
        """Do as `take_in_writes` does, for one weight."""
        written = self.aliases.take_write(name)
        if written is None:
            return
        values, is_rounded = written
        if is_rounded:
            raise ModelError(
                f"{name} was changed through a state_dict() that was taken on some ranks only, and so had it in 16 "
                "bits. Take it and change it on all ranks."
            )
        self._weight(name).write(values)

    def follow_the_state(self) -> None:
        """Bring all that stands for a weight up to date with a new state. Collective, if that needs other ranks."""
        old = self._followed
        if self.holder.stored.params is old.params:
            return
        new = self._followed = _Followed.of(self.holder.stored.params)
        layout = new.params.layout
        trained = {weight.name for weight in layout.trained}
        changed = trained
        if layout is not old.params.layout and layout != old.params.layout:  # some may have been thawed
            self.exact = {name: values for name, values in self.exact.items() if name not in trained}
        elif any(map(operator.is_not, new.frozen, old.frozen)):
            changed = set(self.parameters)
            self._keep_originals()
        if self.gathered:
            self.gathered |= self.full_tensors([name for name in self.gathered if name in changed])
        for name in self.aliases.names():
            if name in changed:
                self._weight(name).update_aliases()
        for name in sorted(changed & self._borrowers.keys()):
            borrower = self._borrowers.pop(name)
            if borrower.successor is None:
                raise ModelError(
                    f"{borrower.name} was given the .data of {name}, and two weights cannot share memory while fmpt "
                    "holds them. Assign a clone, or tie them before training begins."
                )

    def keep_exact(self, name: str, values: Tensor) -> None:
        """Keep a frozen weight's exact `values` on disk. The state's own file serves, if it has all of them."""
        original = static_of(self.holder.stored).originals.get(name)
        if original is not None and original.part is not None and len(original.part) == values.numel():
            whole = original.part.view(values.shape)
            if torch.equal(whole.to(values), values):
                self.exact[name] = whole
                return
        self.exact[name] = originals.on_disk(values)

    def full_tensors(self, names: Iterable[str]) -> dict[str, Tensor]:
        """All-gather the weights `names` into host memory, each in its parameter's dtype. Collective."""
        reader = FullTensors(self.holder.state, torch.float32)
        found = {}
        for name in names:
            values = self.exact.get(name)
            if values is None:
                values = reader.read([name])[name]
            found[name] = values.to(self.dtypes[name])
        return found

    @contextlib.contextmanager
    def gathering(self, names: Collection[str]) -> Iterator[None]:
        """Keep the weights `names` all-gathered for the length of the scope. Collective."""
        added = [name for name in names if name not in self.gathered]
        if added:
            self.gathered |= self._agreed_tensors(added)
        try:
            yield
            self.take_in_writes()
        finally:
            for name in added:
                del self.gathered[name]
                self.aliases.forget(name)  # one rank may keep it, and could not have it follow the weight

    @uninterrupted
    def _agreed_tensors(self, names: Iterable[str]) -> dict[str, Tensor]:
        self.writes.require_alike("attached.whole_weights")
        return self.full_tensors(names)

    def restore(self) -> None:
        """Make the proxies ordinary parameters again. This leaves the whole model in host memory. Collective."""
        for name, values in self.full_tensors(self.parameters).items():
            parameter = self.parameters[name]
            parameter.__class__ = nn.Parameter
            del parameter.fmpt_name, parameter.fmpt_holder
            parameter.data = values.clone() if name in self.exact else values  # which a state may share
            viewed = self._viewed.get(name)
            if viewed is not None:
                viewed.successor = Plain(name, parameter.data)
        for ref, dtype in zip(self._buffer_refs, self._buffer_dtypes, strict=True):
            buffer = own_buffers(ref.module).get(ref.key)
            if buffer is not None:
                own_buffers(ref.module)[ref.key] = buffer.to(dtype)
        for hook in self._hooks:
            hook.remove()
        self.live.model.to(HOST)

    def _weight(self, name: str) -> Weight:
        """All views of a weight share one, so that `assign` can leave them the old values."""
        weight = self._viewed.get(name)
        if weight is None:
            weight = self._viewed[name] = Weight(self, name)
        return weight

    def _share_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        """The model's buffers stay the same objects unless they move, since a script may hold a list of them."""
        first_names = template_of(self.holder.stored).first_names
        for ref in self._buffer_refs:
            values = buffers[first_names[ref.name]]
            own = ref.tensor
            if (type(own), own.dtype, own.device) == (Tensor, values.dtype, values.device) and not own.is_inference():
                own.data = values
            else:
                own_buffers(ref.module)[ref.key] = values

    def _keep_doubles(self) -> None:
        """A state holds nothing wider than fp32."""
        layout = layout_of(self.holder.stored)
        for name, parameter in self.parameters.items():
            bucket = layout.bucket_of(name)
            is_double = parameter.dtype == torch.float64 and not parameter.is_meta
            if is_double and parameter.numel() and not bucket.trainable and not bucket.codec:
                self.keep_exact(name, parameter.detach())

    def _keep_originals(self) -> None:
        """Give every rank the exact values of the frozen weights that the state has rounded to 16 bits."""
        state = self.holder.stored
        layout = layout_of(state)
        reader = FullTensors(state, torch.float32)
        for name, dtype in self.dtypes.items():
            if dtype == torch.float64 and name in self.exact:
                continue
            self.exact.pop(name, None)
            if name in static_of(state).originals and not layout.bucket_of(name).codec:
                self.keep_exact(name, reader.read([name])[name].to(dtype))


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
        is_detached = found.get(prefix + key, weight) is not weight  # as it is not with `keep_vars`
        if type(weight) is AttachedParameter and is_detached:
            found[prefix + key] = weight.fmpt_holder.weights.to_save(weight.fmpt_name, found.values())
