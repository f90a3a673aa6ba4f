"""`fmpt.apply`: any function of a state's model, outside a step."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from fmpt.errors import require_function
from fmpt.model.blocks import blocks_through, find_blocks
from fmpt.model.copying import copy_model
from fmpt.model.criteria import criteria_on
from fmpt.model.index import ModelIndex
from fmpt.runtime import rng
from fmpt.runtime.batch import for_loss
from fmpt.runtime.interrupts import let_through, uninterrupted
from fmpt.runtime.lazy.tensor import LazyTensor
from fmpt.runtime.pool import Pool
from fmpt.runtime.rows.leaves import map_leaves
from fmpt.runtime.scopes import NOTHING, Scope, grad_mode, refuse_function_transforms
from fmpt.sharding.collectives import expected
from fmpt.sharding.collectives.expected import Collectives
from fmpt.sharding.comm.devices import as_current
from fmpt.sharding.comm.group import ALONE, Group
from fmpt.sharding.comm.mesh import READERS, Mesh
from fmpt.sharding.comm.vote import RowCheck, Vote
from fmpt.state import State, conformed, layout_of, ready, require_state, template_of
from fmpt.step.call import Call, other_states
from fmpt.step.transform import RunBlock


def apply(state: State, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fn(model, *args, **kwargs)` in eval mode without gradients, on the state's device and in its precision.

    Whatever `fn` does to the model ends with the call. Collective at ZeRO level 3 and under `ep`, where ranks may do
    different things, and under `tp`, `pp` or `cp`, where a group's ranks must do the same. Otherwise any one rank may
    call it.

    Each call and each data rank samples its own random numbers, and `torch.manual_seed` makes them repeatable.
    """
    return apply_through(None, state, fn, args, kwargs)


@uninterrupted
def apply_through(hook: RunBlock | None, state: State, fn: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """Do as `apply` does, with the model's repeated blocks going through `hook`."""
    refuse_function_transforms("fmpt.apply")
    layout = layout_of(require_state(state, "fmpt.apply"))
    call = _agreed_call(state, fn, args, kwargs)
    results = []

    def body() -> None:
        with (
            _blocks_through(hook, call),
            call.block_scope(),
            call.forward_scope(),
            criteria_on(layout.device, [fn, *args, *kwargs.values()]),
        ):
            moved, named = for_loss((args, kwargs), layout.device)
            with let_through():
                result = fn(call.bound[0].model, *call.arguments(moved), **named)
        results.append(map_leaves(lambda _, leaf: _owned(call, leaf), result))

    with grad_mode(False), as_current(layout.device), _random_numbers(state):
        call.run(body)
    return results[0]


def ranks_needed(state: State, args: Iterable[Any]) -> Group:
    """Give the ranks that must make a call of `apply` together: all, if a model needs them, or else each alone."""
    for each in (state, *args):
        if isinstance(each, State) and layout_of(each).exchanges:
            return layout_of(state).mesh.world
    return ALONE


def _blocks_through(hook: RunBlock | None, call: Call) -> Scope:
    if hook is None:
        return NOTHING
    names = find_blocks(template_of(call.states[0]).index)
    return blocks_through({name: call.bound[0].runnable.module(name) for name in names}, hook)


def _agreed_call(state: State, fn: object, args: tuple, kwargs: dict) -> Call:
    """Check the arguments, together with the other ranks if a model needs them."""
    layout = layout_of(state)
    world = ranks_needed(state, args)
    with Vote(world, "fmpt.apply") as vote:
        require_function("fn", fn, "the model")
        if layout.gathers_new_weights:  # remaking them would need the other ranks
            own = conformed(state)
        else:
            own = ready(state)
        states = [own, *other_states(state, args)]
        layouts = list(map(layout_of, states))
        dummy_buffer = expected.dummy_buffer(layouts)
        rows = RowCheck(layout.mesh, [args, kwargs])
        vote.submit(rows=rows.balance)
    rows.require_alike(vote.result.sum("rows"))
    pool = Pool()
    params = [each.params for each in states]
    collectives = Collectives(world, params, pool, dummy_buffer, expected.vectors(layouts), recorded=False, passes=1)
    return Call("fmpt.apply", states, args, layout.policy.model_hooks, collectives, pool, training=False)


def _random_numbers(state: State) -> Scope:
    """Give the scope in which `fn` samples: anew in each call, apart on each data rank, and alike within one."""
    layout = layout_of(state)
    mesh = layout.mesh
    if template_of(state).live:  # the front end's own generators go on
        return NOTHING
    if mesh.ranks == 1:
        return rng.branched(layout.device, None)
    return rng.branched(layout.device, functools.partial(_key_of_this_data_rank, mesh))


def _key_of_this_data_rank(mesh: Mesh, key: int) -> int:
    if mesh.ranks > mesh.data_ranks:
        key = mesh.group(*READERS).all_gather_object(key)[0]
    return rng.derive(key, mesh.data_rank)


def _owned(call: Call, leaf: Any) -> Any:
    """A weight or a module that `fn` returns is copied, since the original ends with the call."""
    if isinstance(leaf, nn.Module):
        index = ModelIndex(leaf)
        weights = {}
        for weight in index.weights.values():
            weights[id(weight)] = nn.Parameter(weight.detach().clone(), weight.requires_grad)
        copied, _ = copy_model(index, weights, call.layout.device)
        return copied.model
    if not isinstance(leaf, Tensor):
        return leaf
    if isinstance(leaf, LazyTensor | nn.Parameter) or any(bound.binding.is_weight(leaf) for bound in call.bound):
        return leaf.detach().clone()
    return leaf
