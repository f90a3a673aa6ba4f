"""A model's parameters while a state holds their values: the same objects, with their shapes and without memory."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from typing import Any

import optree
import torch
from torch import Tensor, nn

from fmpt._compat import as_plain_tensors, own_parameters
from fmpt.errors import ModelError
from fmpt.model.originals import HARMLESS
from fmpt.sharding.zero.lazy import Lazy
from fmpt.sharding.zero.source import Source

_OF_THE_PARAMETER = HARMLESS | {
    "grad",
    "grad_fn",
    "retains_grad",
    "requires_grad_",
    "is_sparse",
    "itemsize",
    "nelement",
}
_MOVES = {"to", "cpu", "cuda", "float", "half", "bfloat16"}


class Lent(nn.Parameter):
    """Inside a call it stands for the call's weight. Outside, it can be read and written if this rank has it whole."""

    fmpt_name: str
    fmpt_loan: Any

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        is_property = function.__name__ in ("__get__", "__set__")
        asked = getattr(function.__self__ if is_property else function, "__name__", "")
        with as_plain_tensors():
            if asked in _OF_THE_PARAMETER:
                return function(*args, **kwargs)
            if asked in _MOVES and type(args[0]) is Lent and function(*args, **kwargs) is args[0]:
                return args[0]
        if function.__name__ == "__set__":
            return _refuse_other_data(*args)
        if asked == "copy_" and type(args[0]) is Lent and not args[0].fmpt_loan.is_in_a_call:
            return _overwritten(*args, **kwargs)
        if asked == "_has_compatible_shallow_copy_type":
            return True
        if asked.startswith("register_") and not args[0].fmpt_loan.is_in_a_call:
            raise ModelError(
                f"A gradient hook was put on {args[0].fmpt_name} between steps, and would never run. Register it "
                "inside the training step, or leave out what watches gradients."
            )
        stand_ins, kwargs = optree.tree_map(_standing_for, (args, kwargs))
        if asked == "data":
            return stand_ins[0].data
        result = function(*stand_ins, **kwargs)
        if args and type(result) is Writable and result is stand_ins[0]:  # `module.weight *= 2` assigns it
            return args[0]
        return result

    def __deepcopy__(self, memo: dict) -> Any:
        return memo.setdefault(id(self), nn.Parameter(values_of(self).clone(), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


class Writable(Lazy):
    """A view of `parameter` between steps."""

    parameter: Lent

    def view_as_described(self, like: Tensor) -> "Writable":
        return writable(self.parameter, like)

    def being_written(self) -> contextlib.AbstractContextManager:
        return self.parameter.fmpt_loan.editing(self.parameter)

    def untyped_storage(self) -> Any:
        """What saves a model asks for this first. Reading tells it if this rank has only a part."""
        self.values()
        return super().untyped_storage()

    def __deepcopy__(self, memo: dict) -> Any:
        return memo.setdefault(id(self), self.values().clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values().clone().__reduce_ex__(protocol)


def writable(parameter: Lent, like: Tensor | None = None) -> Writable:
    if like is None:
        like = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
    read = functools.partial(parameter.fmpt_loan.values, parameter)
    view: Any = Writable(like, parameter.device, Source(read, parameter.fmpt_name), True)
    view.parameter = parameter
    return view


def _overwritten(parameter: Lent, other: Tensor, non_blocking: bool = False) -> Lent:
    """This needs none of the old values, so it works in every layout."""
    values = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
    with torch.no_grad():
        parameter.fmpt_loan.write(parameter.fmpt_name, values.copy_(other))
    return parameter


def _refuse_other_data(parameter: Lent, data: Any) -> None:
    """`Module.to` assigns a weight that stays where it is to itself, and so does `weight.data *= 2`."""
    is_own_view = type(data) is Writable and data.parameter is parameter
    if data is parameter or (is_own_view and data.shape == parameter.shape and data.is_contiguous()):
        return
    raise ModelError(
        f"{parameter.fmpt_name} was given other memory, as by `.data =` or a cast, while fmpt holds its values. "
        "Write new values with copy_, between steps."
    )


def _standing_for(value: Any) -> Any:
    return value.fmpt_loan.stand_in(value) if type(value) is Lent else value


def values_of(parameter: Lent) -> Tensor:
    return parameter.fmpt_loan.values(parameter)


def hollow_out(parameter: nn.Parameter, device: torch.device) -> None:
    nothing = torch.zeros((), dtype=parameter.dtype, device=device).expand(parameter.shape)
    parameter.grad = None
    if parameter.is_meta:  # whose data cannot be set
        other = nn.Parameter(nothing, parameter.requires_grad)
        vars(other).update(vars(parameter))
        torch.utils.swap_tensors(parameter, other)
    else:
        parameter.data = nothing


def on_the_disk(values: Tensor) -> Tensor:
    """The same values in a temporary file, which takes memory only when they are read."""
    with tempfile.NamedTemporaryFile(prefix="fmpt-") as file:
        file.write(values.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_file(file.name, shared=False, size=values.numel(), dtype=values.dtype).view(values.shape)


def lent_in(module: nn.Module) -> Iterator[tuple[str, Lent]]:
    return ((key, weight) for key, weight in own_parameters(module).items() if type(weight) is Lent)


def fill_state_dict(module: nn.Module, found: dict[str, Any], prefix: str, metadata: object) -> None:
    """A hook, so that `state_dict()` and what is built on it give tensors that can be saved."""
    for key, weight in lent_in(module):
        if prefix + key in found and (values := weight.fmpt_loan.to_save(weight)) is not None:
            found[prefix + key] = values
