"""Runs a position-wise module on this rank's positions, and gives its caller the whole row's output."""

import functools
from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor, nn

from fmpt.errors import ModelError
from fmpt.model.huggingface import caches
from fmpt.positions.arguments import Arguments
from fmpt.positions.verdict import Axis, Verdict
from fmpt.runtime.scopes import grad_mode
from fmpt.transforms.context_parallel.modes import move_the_stream_on
from fmpt.transforms.context_parallel.share import Share


def run_cut(forward: Callable[..., Any], arguments: Arguments, verdict: Verdict, share: Share) -> Any:
    """Give what `forward` would give for these arguments."""
    leaves = arguments.cut(share.take)
    for at, leaf in enumerate(leaves):
        if at not in arguments.dims and _is_an_activation(leaf):
            leaves[at] = share.peers.fan_out(leaf)
    for at in arguments.caches:
        leaves[at] = caches.Postponed()
    if verdict.drops_out:
        move_the_stream_on()
    args, kwargs = arguments.unflatten(leaves)
    outputs, structure = optree.tree_flatten(forward(*args, **kwargs))
    for at in arguments.caches:
        _fill(arguments.leaves[at], leaves[at], share)
    joined: dict[int, Any] = {}
    for output, form in zip(outputs, verdict.outputs, strict=True):
        if not isinstance(form, Axis):
            joined[id(output)] = arguments.leaves[form.at]
        elif id(output) not in joined:
            joined[id(output)] = form.closed(share.join(form.opened(output, arguments.rows), form.dim))
    return structure.unflatten([joined[id(output)] for output in outputs])


def _is_an_activation(leaf: Any) -> bool:
    return type(leaf) is Tensor and not isinstance(leaf, nn.Parameter) and leaf.requires_grad


def _fill(cache: Any, postponed: caches.Postponed, share: Share) -> None:
    """transformers makes a cache in training too. Each rank would hold all positions of every layer in it."""
    if not postponed.states():
        return
    if torch.is_grad_enabled() and caches.only_appends(cache):
        caches.update_when_read(cache, postponed, functools.partial(_joined_later, share))
    else:
        postponed.carry_out(cache, lambda states: share.join(states, 2))


def _joined_later(share: Share, states: Tensor) -> Tensor:
    if share.peers.sequencer.is_closed:
        raise ModelError(
            "Under cp= a key-value cache that was made with gradients can be read only during the call that made it, "
            "since other ranks hold parts of it. Read it there, or make it under torch.no_grad()."
        )
    with grad_mode(True):
        return share.join(states, 2)
