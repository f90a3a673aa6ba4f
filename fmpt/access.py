"""Using a state outside the step: its whole weights, and its model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fmpt import batch as batches
from fmpt.call import Call, guests, spare_for
from fmpt.errors import ConfigError
from fmpt.ops import rng
from fmpt.ops.pool import Pool
from fmpt.ops.precision import autocast, gradients
from fmpt.placement import criteria_on
from fmpt.sharding import flat
from fmpt.sharding.comm.agree import Together
from fmpt.sharding.comm.group import Group
from fmpt.sharding.comm.spare import Spare
from fmpt.sharding.layout import HOST
from fmpt.sharding.zero import predict
from fmpt.sharding.zero.lazy import Lazy
from fmpt.state import State, require_state


def state_dict(state: State, frozen: bool = True, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """Whole weights and buffers on the CPU, under the model's own names, each owning its memory.

    `frozen=False` gives only the weights that are trained. Buffers keep their dtype. Collective if the state is
    sharded or split; otherwise any one rank may call it.
    """
    layout = require_state(state, "fmpt.state_dict")._layout
    with Together(
        layout.groups.world if layout.sharded or layout.exchanges else Group(), "fmpt.state_dict"
    ) as together:
        state = state._conformed()
        check_dtype(dtype)
        together.same = f"frozen={frozen}"
    found = {
        name: values.clone() if at else values
        for names, values in wholes(state, frozen, dtype)
        for at, name in enumerate(names)
    }
    parts = state._template.parts
    return {name: found[name] for name in parts.tensors if name in found}


def check_dtype(dtype: object) -> None:
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ConfigError(f"dtype={dtype!r} is not valid. Use a floating-point torch dtype, such as torch.bfloat16.")


def wholes(state: State, frozen: bool, dtype: torch.dtype) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    """Each weight and saved buffer with all its names, gathering one bucket at a time."""
    for bucket in state._layout.buckets if frozen else state._layout.trainable:
        for weight, whole in (state.master if bucket.trainable else state.params).wholes(bucket):
            yield weight.names, whole.to(HOST, dtype if whole.is_floating_point() else whole.dtype, copy=True)
    for first, names in state._template.saved_buffers.items() if frozen else ():
        yield names, state.buffers[first].to(HOST, copy=True)


def apply(state: State, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`fn(model, *args, **kwargs)` in eval mode without gradients, on the state's device and in its precision.

    Collective at ZeRO level 3, where ranks may do different things, and under tensor parallelism, where a group's
    ranks must do the same. Otherwise any one rank may call it.
    """
    layout = require_state(state, "fmpt.apply")._layout
    alone = not any(each._layout.exchanges for each in (state, *args) if isinstance(each, State))
    world, tp = Group() if alone else layout.groups.world, layout.place.tp
    with Together(world, "fmpt.apply"):
        state = state._conformed()
        states = [state if state._trusted or flat.is_partial(layout) else state._republished(), *guests(state, args)]
        spare = Spare(0, HOST) if alone else spare_for(states)
        mark = batches.checksum([args, kwargs]) if tp > 1 else 0
    if tp > 1:  # a group must sample alike
        seeds, marks = zip(*world.share([int(torch.randint(1 << 50, (), device=HOST)), mark]), strict=True)
        batches.check_alike(marks, tp)
    needs = predict.vectors([each._layout for each in states])
    call, results = Call("fmpt.apply", states, world, Pool(), spare, needs, learnt=False), []

    def body() -> None:
        with contextlib.ExitStack() as stack:
            if layout.place.tp > 1:
                leader = layout.place.data_rank * layout.place.tp
                stack.enter_context(rng.borrowed(layout.device))(seeds[leader])
            stack.enter_context(autocast(layout.device, layout.policy.dtype))
            stack.enter_context(criteria_on(layout.device, [fn, *args, *kwargs.values()]))
            moved, named = batches.for_loss((args, kwargs), layout.device)
            result = fn(call.shells[0].parts.model, *call.models(moved), **named)
        held = {bucket.untyped_storage().data_ptr() for each in states for bucket in each.params.buckets}
        results.append(batches.map_leaves(lambda _, leaf: _owned(leaf, held), result))

    with gradients(False):
        call.run(body, training=False)
    return results[0]


def _owned(leaf: Any, held: set[int]) -> Any:
    """A weight that `fn` returns is copied, since the original belongs to the state or is about to be freed."""
    if not isinstance(leaf, Tensor) or leaf.is_sparse:
        return leaf
    weight = isinstance(leaf, Lazy | torch.nn.Parameter) or leaf.untyped_storage().data_ptr() in held
    return leaf.detach().clone() if weight else leaf
