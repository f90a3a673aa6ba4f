"""The class that a model's own parameters have while a state holds their values."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import optree
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fmpt._compat import as_plain_tensors, never_compiled
from fmpt.errors import ModelError
from fmpt.model.guards import ParameterProxy
from fmpt.runtime.metadata import AUTOGRAD, METADATA, name_of
from fmpt.runtime.scopes import NOTHING, patched
from fmpt.state import layout_of

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder

OWN_ATTRIBUTES = frozenset({"fmpt_name", "fmpt_holder"})  # any other is a script's mark
_MOVES = {"to", "cpu", "cuda", "float", "half", "bfloat16"}
_COPIES = _MOVES | {"clone", "double", "cat", "stack", "tolist", "numpy", "item"}
_ARITHMETIC = {torch.Tag.pointwise, torch.Tag.reduction}


class AttachedParameter(ParameterProxy):
    """A weight of an attached model. Its flags, hooks and marks are its own, and its values and `.grad` are not."""

    answers = METADATA | (AUTOGRAD - {"grad"}) | {"register_hook", "retain_grad", "_backward_hooks", "grad_dtype"}
    fmpt_name: str
    fmpt_holder: "Holder"

    @property
    def grad(self) -> Tensor | None:
        """The gradient since it was last zeroed, in fp32 and without the loss scale."""
        return self.fmpt_holder.gradients.get(self.fmpt_name)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        """Replace the gradient."""
        self.fmpt_holder.gradients.put(self.fmpt_name, grad)

    @grad.deleter
    def grad(self) -> None:
        """Drop the gradient."""
        self.grad = None

    def resolved(self) -> Tensor:
        """Give the call's weight inside a call. Outside one, give the exact values, with a path for gradients."""
        running = self.fmpt_holder.live.running
        if running is not None:
            return running.weight(self)
        if torch.is_grad_enabled() and self.requires_grad:
            with as_plain_tensors():
                return _Exact.apply(self, self.exact)
        return self.exact()

    def exact(self) -> Tensor:
        """Give a tensor without a graph, through which the exact values are read and written."""
        return self.fmpt_holder.weights.view(self.fmpt_name)

    @classmethod
    @never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        asked = name_of(function)
        if asked == "_has_compatible_shallow_copy_type":
            return True
        is_for_a_guard = asked == "stride" and torch.compiler.is_compiling()  # which later reads the object's own
        if asked in cls.answers or is_for_a_guard:
            with as_plain_tensors():
                return function(*args, **kwargs)
        if torch.jit.is_tracing():
            raise ModelError(
                "An attached model cannot be traced. Trace a copy.deepcopy of it, or wait until training has ended."
            )
        if function is torch.autograd.grad:
            return _gradients(*args, **kwargs)
        if args and type(args[0]) is cls:
            answer = args[0]._answer(function, asked, args[1:], kwargs)
            if answer is not NotImplemented:
                return answer
        if "out" in kwargs:
            kwargs = kwargs | {"out": optree.tree_map(_written, kwargs["out"])}
        if kwargs.get("inplace"):
            asked += "_"
        operands = optree.tree_map(functools.partial(_operand, asked), (args, kwargs))
        result = function(*operands[0], **operands[1])
        if args and type(args[0]) is cls and _writes(asked) and result is operands[0][0]:
            return args[0]  # `module.weight *= 2` assigns it
        return result

    def _answer(self, function: Any, asked: str, args: tuple, kwargs: dict) -> Any:
        """Serve the methods that need none of the old values. Gives `NotImplemented` for any other."""
        weights = self.fmpt_holder.weights
        if asked == "__set__" and function.__self__.__name__ == "data":
            return weights.assign(self.fmpt_name, args[0])
        if asked == "__set__":
            with as_plain_tensors():
                return function(self, *args)
        if asked == "register_post_accumulate_grad_hook":
            raise no_accumulation_hooks(self.fmpt_name)
        if asked == "copy_":
            weights.overwrite(self.fmpt_name, args[0])
            return self
        with as_plain_tensors():
            if asked in _MOVES and function(self, *args, **kwargs) is self:
                return self
        return NotImplemented

    def __deepcopy__(self, memo: dict) -> Any:
        with torch.no_grad():
            return memo.setdefault(id(self), nn.Parameter(self.exact().__deepcopy__({}), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


def _gradients(outputs: Any, inputs: tuple, **options: Any) -> tuple:
    """Do as `torch.autograd.grad` does. A parameter's gradient has its dtype, and not that of the call's weight."""
    leaves = optree.tree_map(leaf_of, (outputs, inputs))
    with as_plain_tensors() if AttachedParameter in map(type, optree.tree_leaves(leaves)) else NOTHING:
        grads = list(torch.autograd.grad(*leaves, **options))
    for at, (wanted, grad) in enumerate(zip(inputs, grads, strict=True)):
        if type(wanted) is AttachedParameter and grad is not None:
            grads[at] = grad.to(wanted.dtype)
    return tuple(grads)


def _written(value: Any) -> Any:
    if type(value) is AttachedParameter:
        return value.exact()
    return value


def leaf_of(value: Any) -> Any:
    """Give the tensor that a graph has for a parameter."""
    if type(value) is not AttachedParameter or not value.fmpt_holder.is_in_a_call:
        return value
    layout = layout_of(value.fmpt_holder.stored)
    if layout.is_on_some_stages(layout.bucket_of(value.fmpt_name)):
        raise ModelError(
            f"torch.autograd.grad or backward(inputs=...) was asked for {value.fmpt_name}, which only some stages "
            "hold. Run a plain backward and read its .grad, or use zero=3 in the place of pp."
        )
    if layout.named[value.fmpt_name].grid_split:
        raise ModelError(
            f"torch.autograd.grad or backward(inputs=...) was asked for {value.fmpt_name}, which tp splits. Run a "
            "plain backward and read its .grad, or use zero=3 in the place of tp."
        )
    return value.resolved()


def _operand(asked: str, value: Any) -> Any:
    """Choose what an operator gets for a parameter.

    In a call, products read the call's weight, which may be rounded. Writes, clones and arithmetic without gradients,
    such as a moving average, get the exact values. So do views and other arithmetic, where that sends nothing.
    """
    if type(value) is not AttachedParameter:
        return value
    is_bookkeeping = _is_arithmetic(asked) and not torch.is_grad_enabled()
    if is_bookkeeping or asked == "data" or _writes(asked) or (asked == "detach" and value.requires_grad):
        return value.exact()
    weight = value.resolved()
    holder = value.fmpt_holder
    if not holder.is_in_a_call:
        return weight
    is_rounded = weight.dtype != value.dtype
    takes_a_gradient = torch.is_grad_enabled() and value.requires_grad
    keeps_the_dtype = asked in _COPIES or _is_arithmetic(asked)
    if is_rounded:
        wants_exact = keeps_the_dtype or _is_a_view(asked)
    else:
        wants_exact = _is_a_view(asked) and not takes_a_gradient  # since it may be written to
    if wants_exact and (asked == "clone" or holder.weights.is_on_the_device(value.fmpt_name)):
        return _Exact.apply(weight, value.exact) if takes_a_gradient else value.exact()
    if is_rounded and (keeps_the_dtype or not torch.is_autocast_enabled(weight.device.type)):
        return weight.to(value.dtype)
    return weight


def _writes(asked: str) -> bool:
    is_in_place_operator = asked.startswith("__i") and hasattr(Tensor, f"__{asked[3:]}")
    return is_in_place_operator or asked == "__setitem__" or (asked.endswith("_") and not asked.endswith("__"))


@functools.cache
def _is_arithmetic(asked: str) -> bool:
    """Tell whether a function works value by value, or reduces values, by the tags that torch gives its operator."""
    name = asked.removeprefix("_foreach_").strip("_").replace("truediv", "div")
    for candidate in (name, name.removeprefix("r"), f"linalg_{name}"):
        operator: Any = getattr(torch.ops.aten, candidate, None)
        if hasattr(operator, "overloads"):
            return any(_ARITHMETIC.intersection(getattr(operator, each).tags) for each in operator.overloads())
    return False


@functools.cache
def _is_a_view(asked: str) -> bool:
    operator: Any = getattr(torch.ops.aten, asked, None)
    if hasattr(operator, "overloads"):
        return any(getattr(operator, each).is_view for each in operator.overloads())
    return asked in ("__getitem__", "T", "mT")


class _Exact(torch.autograd.Function):
    """A parameter's exact values. The gradient goes to `weight`: the call's, or outside one the parameter itself."""

    generate_vmap_rule = True

    @staticmethod
    def forward(weight: Tensor, read: Callable[[], Tensor]) -> Tensor:
        """Read the values."""
        return read()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        """Save nothing. `torch.func` needs this method."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        """Pass the gradient on."""
        return grad, None


@contextlib.contextmanager
def serving_grad(holder: "Holder") -> Iterator[None]:
    """Have the holder get the gradients that reach the parameters themselves, and make the model's `zero_grad` free."""
    model = holder.model
    with contextlib.ExitStack() as stack:
        with as_plain_tensors():
            for parameter in holder.weights.parameters.values():
                if parameter.is_floating_point():
                    stack.callback(_hook_accumulation(parameter).remove)
        if type(model).zero_grad is nn.Module.zero_grad and "zero_grad" not in vars(model):
            stack.enter_context(patched(vars(model), {"zero_grad": functools.partial(_zero_grad, model)}))
        yield


def _hook_accumulation(parameter: Tensor) -> RemovableHandle:
    requires_grad = parameter.requires_grad
    parameter.requires_grad = True  # or torch would refuse the hook
    handle = parameter.register_post_accumulate_grad_hook(_take_own_gradient)
    parameter.requires_grad = requires_grad
    return handle


def _take_own_gradient(parameter: AttachedParameter) -> None:
    own: Any = Tensor.grad
    with as_plain_tensors():
        grad = own.__get__(parameter)
        own.__set__(parameter, None)
    parameter.fmpt_holder.gradients.add_local(parameter.fmpt_name, grad)


def _zero_grad(model: nn.Module, set_to_none: bool = True) -> None:
    """torch's own reads each `.grad` before it drops it, which would expose them. A copy of the model has this too."""
    names: dict[Holder, set[str]] = {}
    for parameter in model.parameters():
        if set_to_none and type(parameter) is AttachedParameter:
            names.setdefault(parameter.fmpt_holder, set()).add(parameter.fmpt_name)
        elif set_to_none:
            parameter.grad = None
    for holder, own in names.items():
        holder.gradients.drop(own)
    if not set_to_none:
        nn.Module.zero_grad(model, set_to_none)


def no_accumulation_hooks(name: str) -> ModelError:
    """Make the error for a hook that expects `.grad` in the middle of backward."""
    return ModelError(
        f"{name} has a post-accumulate hook, but its .grad is complete only when backward has ended. Use "
        "register_hook, or read .grad after backward."
    )
