"""The blocks of a call's models, and how passes that only find something out run them."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from fmpt._compat import any_transform_is_on, compiler_is_loaded
from fmpt.model.blocks import find_blocks
from fmpt.model.template import Template
from fmpt.runtime.scopes import NOTHING, Scope
from fmpt.state import layout_of, template_of
from fmpt.step.passes import Passes

_blocks: "weakref.WeakKeyDictionary[Template, tuple[str, ...]]" = weakref.WeakKeyDictionary()


def every_block(passes: Passes) -> dict[str, nn.Module]:
    """Give the blocks of all the call's models, by names in which places are counted."""
    found = {}
    for number, (state, bound) in enumerate(zip(passes.plan.states, passes.call.bound, strict=True)):
        layout = layout_of(state)
        for name in layout.placed_blocks or layout.policy.blocks or _repeated_blocks(template_of(state)):
            found[f"{number} {name}"] = bound.runnable.module(name)
    return found


def _repeated_blocks(template: Template) -> tuple[str, ...]:
    if template not in _blocks:
        _blocks[template] = find_blocks(template.index)
    return _blocks[template]


def outside_the_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `torch.compile` from tracing a function."""
    if compiler_is_loaded():
        return torch.compiler.disable(function)
    return function


class GraphIsNeeded(RuntimeError):
    """The loss differentiates through a block, in a pass that keeps no activations."""


def without_a_graph(is_wanted: bool) -> Scope:
    """Give a scope that saves nothing for backward. Unlike `no_grad`, it changes no path, kernel or random number."""
    if not is_wanted or any_transform_is_on():  # torch.func differentiates by itself, and allows no hooks
        return NOTHING
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _refuse_backward)


def _refuse_backward(nothing: None) -> NoReturn:
    raise GraphIsNeeded("The loss has begun to differentiate through the model by itself. Build the step again.")
