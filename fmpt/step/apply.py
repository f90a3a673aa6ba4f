"""`fmpt.apply`: any function of a state's model, outside a step."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fmpt.errors import require_function
from fmpt.model.copying import copy_model
from fmpt.model.criteria import criteria_on
from fmpt.model.index import ModelIndex
from fmpt.runtime import rng
from fmpt.runtime.batch import for_loss, map_leaves
from fmpt.runtime.interrupts import let_through, uninterrupted
from fmpt.runtime.lazy.tensor import LazyTensor
from fmpt.runtime.pool import Pool
from fmpt.runtime.scopes import grad_mode
from fmpt.sharding.collectives import expected
from fmpt.sharding.collectives.expected import Collectives
from fmpt.sharding.comm.devices import as_current
from fmpt.sharding.comm.group import ALONE
from fmpt.sharding.comm.mesh import READERS
from fmpt.sharding.comm.vote import RowCheck, Vote
from fmpt.sharding.layout.layout import HOST
from fmpt.state import State, conformed, layout_of, ready, require_state
from fmpt.step.call import Call, other_states


@uninterrupted
def apply(state: State, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`fn(model, *args, **kwargs)` in eval mode without gradients, on the state's device and in its precision.

    Whatever `fn` does to the model ends with the call. Collective at ZeRO level 3, where ranks may do different things,
    and under `tp` or `pp`, where a group's ranks must do the same. Otherwise any one rank may call it.
    """
    layout = layout_of(require_state(state, "fmpt.apply"))
    collective = any(layout_of(each).exchanges for each in (state, *args) if isinstance(each, State))
    world = layout.mesh.world if collective else ALONE
    with Vote(world, "fmpt.apply") as vote:
        require_function("fn", fn, "the model")
        # Where new weights are gathered, remaking them would need the other ranks.
        own = conformed(state) if layout.gathers_new_weights else ready(state)
        states = [own, *other_states(state, args)]
        layouts = list(map(layout_of, states))
        dummy_buffer, rows = expected.dummy_buffer(layouts), RowCheck(layout.mesh, [args, kwargs])
        vote.submit(rows=rows.balance)
    rows.require_alike(vote.result.sum("rows"))

    seed = None
    if layout.mesh.ranks > layout.mesh.data_ranks:  # ranks with the same rows must sample alike
        seed = layout.mesh.group(*READERS).all_gather_object(int(torch.randint(1 << 50, (), device=HOST)))[0]
    pool, results = Pool(), []
    collectives = Collectives(
        world, [each.params for each in states], pool, dummy_buffer, expected.vectors(layouts), False
    )
    call = Call("fmpt.apply", states, args, layout.policy.model_hooks, collectives, pool, training=False)

    def body() -> None:
        with contextlib.ExitStack() as stack:
            if seed is not None:
                stack.enter_context(rng.borrowed(layout.device))(seed)
            stack.enter_context(call.forward_scope())
            stack.enter_context(criteria_on(layout.device, [fn, *args, *kwargs.values()]))
            moved, named = for_loss((args, kwargs), layout.device)
            with let_through():
                result = fn(call.bound[0].model, *call.arguments(moved), **named)
        results.append(map_leaves(lambda _, leaf: _owned(call, leaf), result))

    with grad_mode(False), as_current(layout.device):
        call.run(body)
    return results[0]


def _owned(call: Call, leaf: Any) -> Any:
    """A weight or a module that `fn` returns is copied, since the original ends with the call."""
    if isinstance(leaf, nn.Module):
        index = ModelIndex(leaf)
        weights = {id(w): nn.Parameter(w.detach().clone(), w.requires_grad) for w in index.weights.values()}
        return copy_model(index, weights, call.layout.device)[0].model
    if not isinstance(leaf, Tensor):
        return leaf
    if isinstance(leaf, LazyTensor | nn.Parameter) or any(bound.binding.is_weight(leaf) for bound in call.bound):
        return leaf.detach().clone()
    return leaf
