"""`fmpt.export`: a folder that `from_pretrained` reads, written one bucket at a time."""

import collections
import copy
import os
import secrets
from pathlib import Path

import torch

from fmpt.access import check_dtype, state_dict, wholes
from fmpt.checkpoint import files, folder
from fmpt.sharding.comm.agree import Together
from fmpt.state import State, require_state


def export(state: State, path: str | os.PathLike, dtype: torch.dtype = torch.float32) -> Path:
    """Write model.safetensors into the folder `path`, and a Hugging Face model's configs beside it. Collective.

    No rank holds more than one whole bucket. For a PEFT model this writes the adapter, as its `save_pretrained` does.
    """
    layout = require_state(state, "fmpt.export")._layout
    world, template, model = layout.groups.world, state._template, state._template.parts.model
    with Together(world, "fmpt.export"), folder.explained("export to", path):
        check_dtype(dtype)
        state, target = state._conformed(), Path(path)
        if world.rank == 0:
            target.mkdir(parents=True, exist_ok=True)
    if hasattr(model, "peft_config"):
        trained = state_dict(state, frozen=False, dtype=dtype)
        with Together(world, "fmpt.export"), folder.explained("export to", path):
            if world.rank == 0:
                model.save_pretrained(str(target), state_dict=trained, save_embedding_layers=False)
        return target

    # A tied weight is written once, under the name that the others are tied to.
    followers = getattr(model, "all_tied_weights_keys", None) or ()
    held = {w.names: (layout.buckets[w.bucket].dtype, w.shape) for w in layout.weights}
    forms = {names: (dtype if kind.is_floating_point else kind, shape) for names, (kind, shape) in held.items()}
    for first, names in template.saved_buffers.items():
        forms[names] = state.buffers[first].dtype, tuple(state.buffers[first].shape)
    keyed = {next((name for name in names if name not in followers), names[0]): form for names, form in forms.items()}
    tensors, draft = (values for _, values in wholes(state, True, dtype)), target / f"fmpt-{secrets.token_hex(8)}.tmp"
    with Together(world, "fmpt.export"), folder.explained("export to", path):
        try:
            if world.rank == 0:
                files.write(draft, keyed, tensors)
                _write_configs(model, target, dtype)
                os.replace(draft, target / "model.safetensors")
        finally:
            collections.deque(tensors, 0)  # every rank takes part in every gather, even if writing has failed
            draft.unlink(missing_ok=True)
    return target


def _write_configs(model: object, target: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(getattr(model, "config", None))
    if config is not None and hasattr(config, "save_pretrained"):
        config.architectures, config.dtype = [type(model).__name__], dtype
        config.save_pretrained(target)
        if generation := getattr(model, "generation_config", None):
            generation.to_json_file(target / "generation_config.json")
