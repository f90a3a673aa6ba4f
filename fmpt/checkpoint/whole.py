"""`fmpt.state_dict`: a state's whole weights, whatever its layout."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fmpt.errors import ConfigError
from fmpt.sharding.comm.agree import Agreement
from fmpt.sharding.comm.group import ALONE
from fmpt.sharding.layout import HOST
from fmpt.state import State, conformed, layout_of, require_state, template_of


def state_dict(state: State, frozen: bool = True, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """Whole weights and buffers on the CPU, under the model's own names, each owning its memory.

    `frozen=False` gives only the weights that are trained. Buffers keep their dtype. Collective if the state is
    sharded or split; otherwise any one rank may call it.
    """
    layout = layout_of(require_state(state, "fmpt.state_dict"))
    with Agreement(layout.mesh.world if layout.is_spread else ALONE, "fmpt.state_dict") as agreement:
        state = conformed(state)
        check_dtype(dtype)
        agreement.same = f"frozen={frozen}"
    found = {}
    for (first, *ties), values in wholes(state, frozen, dtype):
        found[first] = values
        found.update({name: values.clone() for name in ties})
    return {name: found[name] for name in template_of(state).index.tensors if name in found}


def check_dtype(dtype: object) -> None:
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ConfigError(f"dtype={dtype!r} is not valid. Use a floating-point torch dtype, such as torch.bfloat16.")


def wholes(state: State, frozen: bool, dtype: torch.dtype) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    """Each weight and saved buffer with all its names, gathering one bucket at a time."""
    layout = layout_of(state)
    for bucket in layout.buckets if frozen else layout.trainable:
        source = state.master if bucket.trainable else state.params
        for weight, whole in source.wholes(bucket):
            yield weight.names, whole.to(HOST, dtype if whole.is_floating_point() else whole.dtype, copy=True)
    if frozen:
        for first, names in template_of(state).saved_buffers.items():
            yield names, state.buffers[first].to(HOST, copy=True)
