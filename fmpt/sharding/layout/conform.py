"""Brings what a user gives for a field of a state into that field's form, or refuses it. The kernels trust this."""

from typing import Any

import torch
from torch import Tensor

from fmpt.errors import StateError, listing, require_count, require_number, suggestion
from fmpt.ops.codecs import Correction
from fmpt.ops.operands import plain_memory
from fmpt.ops.stored import BufferSpec, Rounding, Stored, codec_of, decoded, form_of, map_arrays, store
from fmpt.runtime import pool
from fmpt.runtime.immutable import Frozen
from fmpt.runtime.scaler import Scaler
from fmpt.sharding.layout import flat, masters
from fmpt.sharding.layout.flat import Flat, Structure


def conform(name: str, value: Any, like: Any) -> Any:
    """Give `value` in the form of `like`, which is the state's field `name`."""
    if name == "extras":
        return _extras(value)
    if isinstance(like, Flat):
        return conform_weights(f"state.{name}", value, like)
    if isinstance(like, Scaler):
        given = value._asdict() if isinstance(value, Scaler) else value
        return Scaler(**_mapping(name, given, like._asdict()))
    if isinstance(like, dict):
        return Frozen(_mapping(name, value, like))
    if isinstance(value, float) and value.is_integer() and like.dtype == torch.int64:
        value = int(value)
    if not isinstance(value, Tensor) and like.dtype == torch.int64:
        require_count(f"state.{name}", value, least=0)
    elif not isinstance(value, Tensor):
        require_number(f"state.{name}", value)
    if torch.as_tensor(value).shape != like.shape:
        raise StateError(f"state.{name} must be a tensor of shape {list(like.shape)}.")
    return plain_memory(torch.as_tensor(value).detach().to(like.device, like.dtype))


def conform_weights(name: str, value: Any, like: Flat) -> Flat:
    """Give `value` in the form of `like`.

    It is a whole tree laid out as `like` is, or a dict of the weights in which to differ from `like`.
    """
    if isinstance(value, dict):
        value = _with_some_changed(name, like, value)
    if not isinstance(value, Flat) or Structure(value.layout, value.kind) != Structure(like.layout, like.kind):
        raise StateError(
            f"{name} takes a dict of weights, or a tree_map over the {like.kind} of a state with the same layout. "
            "step.init(state) changes a state's layout."
        )
    if value.layout != like.layout:
        value = _repacked(value, like)
    buckets: list[Stored] = []
    for bucket, form, old in zip(value.stored, like.layout.forms(like.kind), like.stored, strict=True):
        if like.kind == "master":  # slots are encoded as they were
            form = form._replace(codec=codec_of(old))
        if isinstance(form.codec, Correction | Rounding):  # masters and their compute weights are encoded together
            form = form._replace(codec=None)
        buckets.append(_in_form(name, bucket, form))
    return Flat(like.layout, like.kind, buckets)


def _repacked(params: Flat, like: Flat) -> Flat:
    """Give the `params` of another state of the same model in the buckets and the dtypes of `like`."""
    forms = like.layout.forms("params")
    structure = Structure(like.layout, "params")
    leaves = []
    for weight in structure.weights:
        leaf = params[weight.name]
        if isinstance(leaf, Tensor):
            leaf = leaf.to(forms[weight.bucket].dtype)
        leaves.append(leaf)
    return Flat.__tree_unflatten__(structure, leaves)


def _in_form(name: str, bucket: Stored, form: BufferSpec) -> Stored:
    if form.codec and form_of(bucket) == form:
        return bucket
    values = decoded(bucket)
    if values.dtype != form.dtype:
        raise StateError(f"A leaf of {name} is no longer {form.dtype} but {values.dtype}. Keep each leaf's form.")
    if form.codec is None:
        return plain_memory(values.to(form.device))
    encoded = form.make(pool.zeros)
    store(encoded, values)
    return encoded


def masters_following(master: Flat, params: Flat) -> Flat:
    """Give masters that round to `params`. Those that already do keep their extra digits."""
    layout = master.layout
    buckets = []
    for bucket, old, values in zip(layout.trainable, map(decoded, master.stored), params.stored, strict=False):
        new = masters.own_part(layout, bucket, values).to(old.device)
        buckets.append(torch.where(old.to(new.dtype) == new, old, new))
    return Flat(layout, "master", buckets)


def _mapping(name: str, given: Any, like: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(given, dict) or set(given) != set(like):
        raise StateError(f"state.{name} must hold {listing(like) or 'nothing'}. Start from the old state.{name}.")
    return {key: conform(f"{name}[{key!r}]", given[key], like[key]) for key in like}


def _extras(value: Any) -> Frozen:
    if not isinstance(value, dict) or not all(map(torch.is_tensor, flat.storage(value))):
        raise StateError("state.extras must be a dict whose leaves are tensors. Wrap numbers in torch.tensor.")
    return Frozen(value)


def _with_some_changed(name: str, like: Flat, changes: dict[str, Any]) -> Flat:
    for key, values in changes.items():
        if key not in like:
            raise StateError(f"{name}[{key!r}] must be one of its weights.{suggestion(key, like)}")
        if not isinstance(values, Tensor) or values.shape != like[key].shape:
            raise StateError(f"{name}[{key!r}] must be a tensor of shape {list(like[key].shape)}.")
    touched = {like.layout.named[key].bucket for key in changes}
    buckets: list[Stored] = []
    for index, bucket in enumerate(like.stored):
        if index in touched:
            buckets.append(decoded(bucket).clone())
        else:
            buckets.append(map_arrays(torch.clone, bucket))
    changed = Flat(like.layout, like.kind, buckets)
    for key, values in changes.items():
        changed[key].copy_(values.detach())
    return changed
