"""Takes over `loss.backward()` inside a call, so that a script's own backward feeds the holder's gradients."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import optree
import torch
from torch import Tensor

from fmpt.attached.parameters import leaf_of
from fmpt.attached.stages import on_the_first_holder
from fmpt.errors import LossError, ModelError
from fmpt.model.collector import Take
from fmpt.model.guards import StaleParameter, nodes_behind
from fmpt.runtime.lazy.tensor import LazyTensor
from fmpt.runtime.scopes import ProcessWide, patched, profiled, without_autocast
from fmpt.sharding.layout.layout import ParamInfo
from fmpt.state import layout_of

if TYPE_CHECKING:
    from fmpt.attached.holder import Holder

# Takes the tensors that backward starts from, and a function that runs torch's own from such tensors.
Handler = Callable[[list[Tensor], Callable[[list[Tensor]], None]], None]

_handler: contextvars.ContextVar[Handler | None] = contextvars.ContextVar("fmpt_backward", default=None)


@contextlib.contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    """Send this thread's `backward` calls to `handler`.

    It runs with the context variables of the scope's start, so nothing that a forward pass has opened reaches it.
    """
    outside = contextvars.copy_context()
    token = _handler.set(lambda *args: outside.copy().run(handler, *args))
    try:
        with _wrapped_backward:
            yield
    finally:
        _handler.reset(token)


def _wrapping_backward() -> contextlib.AbstractContextManager:
    plain = torch.autograd.backward
    wrapper = functools.wraps(plain)(functools.partial(_backward, plain))
    return patched(vars(torch.autograd), {"backward": wrapper})


_wrapped_backward = ProcessWide(_wrapping_backward)


def _backward(
    plain: Callable[..., None],
    /,
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    grad_variables: Any = None,
    inputs: Any = None,
) -> None:
    handler = _handler.get()
    if handler is None:
        plain(tensors, grad_tensors, retain_graph, create_graph, grad_variables, inputs)
        return
    if create_graph:
        raise LossError(
            "backward(create_graph=True) would leave a graph on .grad, which fmpt keeps in flat buffers. Take such "
            "gradients with torch.autograd.grad(loss, weights, create_graph=True)."
        )
    if inputs is not None:
        inputs = list(map(leaf_of, _listed(inputs)))

    def go_on(roots: list[Tensor]) -> None:
        """This call may be inside another model's, whose handler is the next."""
        _backward(plain, roots, grad_tensors, retain_graph, False, grad_variables, inputs)

    handler(_listed(tensors), go_on)


def _listed(tensors: Any) -> list[Any]:
    if isinstance(tensors, Tensor):
        return [tensors]
    return list(tensors)


def run_backward(holder: "Holder", backward: Callable[[], None], take: Take, scale: Tensor | float) -> None:
    """Run autograd in a call, from roots times `scale`. `take` gets the trained weights' gradients."""
    running = holder.live.prepared()
    layout = layout_of(holder.stored)
    take = on_the_first_holder(layout, take)
    with profiled("backward"), without_autocast(layout.device), running.holding_weights(holder.model):
        for binding in running.bindings():
            backward = functools.partial(binding.collector.during, backward, take)
        holder.gradients.scale_of_backward = scale
        try:
            backward()
        finally:
            holder.gradients.scale_of_backward = None
            running.mirrors.end_backward()


def refuse_a_late_backward(result: Any) -> None:
    """Have a backward say why it cannot pass through the `result` of a call, if that depends on the call's weights."""
    for tensor in optree.tree_leaves(result):
        if not isinstance(tensor, Tensor) or tensor.grad_fn is None:
            continue
        leaves = (getattr(node, "variable", None) for node in nodes_behind(tensor))
        if any(isinstance(leaf, StaleParameter | LazyTensor) for leaf in leaves):
            tensor.register_hook(_raise_too_late)


def _raise_too_late(grad: Tensor) -> None:
    raise ModelError(
        "backward has reached a result of an earlier attached.run, whose weights are gone. Call backward inside the "
        "function that runs forward, and detach what you keep."
    )


def in_evaluation(holder: "Holder", roots: list[Tensor], backward: Callable[[list[Tensor]], None]) -> None:
    """Serve a backward in a call that expects none. Its gradients stay on this rank until the ranks next sum theirs."""
    stages = layout_of(holder.stored).mesh.stages

    def take(weights: Sequence[ParamInfo], grads: Sequence[Tensor]) -> None:
        for weight, grad in zip(weights, grads, strict=True):
            if weight.grid_split:
                raise ModelError(
                    f"A backward in evaluation has reached {weight.name}, which tp splits. Take the gradients that "
                    "you need with torch.autograd.grad."
                )
            holder.gradients.add_local(weight.name, grad * stages)  # one stage has it, and all ranks' are averaged

    run_backward(holder, functools.partial(backward, roots), take, scale=1.0)
