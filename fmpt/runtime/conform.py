"""Brings what a user gives for a field of a state into that field's form, or refuses it. The kernels trust this."""

from typing import Any

import optree
import torch
from torch import Tensor

from fmpt.errors import StateError, listing, require_number, suggestion
from fmpt.precision.scaler import Scaler
from fmpt.runtime.frozen import Frozen
from fmpt.sharding import flat
from fmpt.sharding.flat import Flat, is_flat


def conform(name: str, value: Any, like: Any) -> Any:
    """`value` in the form of `like`, the field `name`."""
    if name == "extras":
        return _extras(value)
    if isinstance(like, Flat):
        return conform_weights(f"state.{name}", value, like)
    if isinstance(like, Scaler):
        given = value._asdict() if isinstance(value, Scaler) else value
        return Scaler(**_mapping(name, given, like._asdict()))
    if isinstance(like, dict):
        return Frozen(_mapping(name, value, like))
    if name == "lr_factor" and not isinstance(value, Tensor):
        require_number(name, value)
    if not isinstance(value, Tensor | int | float) or torch.as_tensor(value).shape != like.shape:
        raise StateError(f"state.{name} must be a tensor of shape {list(like.shape)}.")
    return torch.as_tensor(value).detach().to(like.device, like.dtype).contiguous()


def conform_weights(name: str, value: Any, like: Flat) -> Flat:
    """`value` is a whole tree laid out as `like` is, or a dict of the weights in which to differ from `like`."""
    if isinstance(value, dict):
        return _with_some_changed(name, like, value)
    if not isinstance(value, Flat) or (value.layout, value.kind) != (like.layout, like.kind):
        raise StateError(
            f"{name} takes a dict of weights, or a tree_map over the {like.kind} of a state with the same layout. "
            "step.init(state) changes a state's layout."
        )
    buckets = []
    for bucket, (_, dtype, device) in zip(value.buckets, flat.describe(like.layout, like.kind), strict=True):
        if bucket.dtype != dtype:
            raise StateError(f"A leaf of {name} is no longer {dtype} but {bucket.dtype}. Keep each leaf's form.")
        buckets.append(bucket.to(device))
    return Flat(like.layout, like.kind, buckets)


def masters_following(master: Flat, params: Flat) -> Flat:
    """Masters that round to `params`. Those that already do keep their extra digits."""
    layout, buckets = master.layout, []
    for bucket, old, values in zip(layout.trainable, master.buckets, params.buckets, strict=False):
        new = flat.master_part(layout, bucket, values).to(old.device)
        buckets.append(torch.where(old.to(new.dtype) == new, old, new))
    return Flat(layout, "master", buckets)


def _mapping(name: str, given: Any, like: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(given, dict) or set(given) != set(like):
        raise StateError(f"state.{name} must hold {listing(like) or 'nothing'}. Start from the old state.{name}.")
    return {key: conform(f"{name}[{key!r}]", given[key], like[key]) for key in like}


def _extras(value: Any) -> Frozen:
    wrong = StateError("state.extras must be a dict whose leaves are tensors. Wrap numbers in torch.tensor.")
    if not isinstance(value, dict):
        raise wrong
    for leaf in optree.tree_leaves(value, is_leaf=is_flat, namespace="fmpt"):
        tensors = leaf.buckets if is_flat(leaf) else [leaf]
        if not all(map(torch.is_tensor, tensors)):
            raise wrong
    return Frozen(value)


def _with_some_changed(name: str, like: Flat, changes: dict[str, Any]) -> Flat:
    changed = like.map_buckets(torch.clone)
    for key, values in changes.items():
        if key not in changed:
            raise StateError(f"{name}[{key!r}] must be one of its weights.{suggestion(key, like)}")
        if getattr(values, "shape", None) != changed[key].shape:
            raise StateError(f"{name}[{key!r}] must be a tensor of shape {list(changed[key].shape)}.")
        changed[key].copy_(values.detach())
    return changed
