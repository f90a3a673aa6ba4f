"""The class that a model's own parameters have while a state holds their values."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from fmpt._compat import as_plain_tensors
from fmpt.errors import ModelError
from fmpt.model.guards import ParameterProxy
from fmpt.runtime.metadata import AUTOGRAD, METADATA, name_of

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder

_MOVES = {"to", "cpu", "cuda", "float", "half", "bfloat16"}


class AttachedParameter(ParameterProxy):
    """A weight of an attached model. Outside a call it can be read and written, if this rank has it whole."""

    answers = METADATA | AUTOGRAD
    fmpt_name: str
    fmpt_holder: "Holder"

    def resolved(self) -> Tensor:
        """Give the call's weight inside a call, and a view of the state's outside."""
        if self.fmpt_holder.is_in_a_call:
            return self.fmpt_holder.live.bound[self.fmpt_name]
        return self.fmpt_holder.weights.view(self.fmpt_name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        asked = name_of(function)
        if asked == "_has_compatible_shallow_copy_type":
            return True
        if asked in cls.answers or not args or type(args[0]) is not cls:
            return super().__torch_function__(function, types, args, kwargs)
        parameter = args[0]
        if asked == "__set__":
            return _set(function, *args)
        with as_plain_tensors():
            if asked in _MOVES and function(*args, **kwargs) is parameter:
                return parameter
        if asked == "copy_" and not parameter.fmpt_holder.is_in_a_call:
            parameter.fmpt_holder.weights.overwrite(parameter.fmpt_name, args[1])
            return parameter
        if asked.startswith("register_") and not parameter.fmpt_holder.is_in_a_call:
            raise ModelError(
                f"A gradient hook was put on {parameter.fmpt_name} between steps, and would never run. Register it "
                "inside the training step, or leave out what watches gradients."
            )
        resolved = parameter.resolved()
        if asked == "data":
            return resolved.data
        result = super().__torch_function__(function, types, (resolved, *args[1:]), kwargs)
        if result is resolved and not parameter.fmpt_holder.is_in_a_call:  # `module.weight *= 2` assigns it
            return parameter
        return result

    def __deepcopy__(self, memo: dict) -> Any:
        return memo.setdefault(
            id(self), nn.Parameter(self.fmpt_holder.weights.values(self).clone(), self.requires_grad)
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


def _set(setter: Any, parameter: AttachedParameter, value: Any) -> None:
    """`requires_grad` and `grad` are the parameter's own. Its `data` is the state's."""
    if setter.__self__.__name__ not in AttachedParameter.answers:
        parameter.fmpt_holder.weights.assign(parameter.fmpt_name, value)
        return
    with as_plain_tensors():
        setter(parameter, value)
