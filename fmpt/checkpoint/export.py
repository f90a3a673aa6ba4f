"""`fmpt.export`: a folder that `from_pretrained` reads, written one bucket at a time."""

import collections
import os
import secrets
from pathlib import Path

import torch

from fmpt.checkpoint import files, folder
from fmpt.checkpoint.whole import check_dtype, state_dict, wholes
from fmpt.integrations import huggingface
from fmpt.sharding.comm.agree import Agreement
from fmpt.state import State, conformed, layout_of, require_state, template_of


def export(state: State, path: str | os.PathLike, dtype: torch.dtype = torch.float32) -> Path:
    """Write model.safetensors into the folder `path`, and a Hugging Face model's configs beside it. Collective.

    No rank holds more than one whole bucket. For a PEFT model this writes the adapter, as its `save_pretrained` does.
    """
    layout = layout_of(require_state(state, "fmpt.export"))
    world, model = layout.mesh.world, template_of(state).index.model
    with Agreement(world, "fmpt.export"), folder.explained("export to", path):
        check_dtype(dtype)
        state, target = conformed(state), Path(path)
        if world.rank == 0:
            target.mkdir(parents=True, exist_ok=True)
    if huggingface.is_adapted(model):
        trained = state_dict(state, frozen=False, dtype=dtype)
        with Agreement(world, "fmpt.export"), folder.explained("export to", path):
            if world.rank == 0:
                huggingface.write_adapter(model, trained, target)
        return target

    tensors, draft = (values for _, values in wholes(state, True, dtype)), target / f"fmpt-{secrets.token_hex(8)}.tmp"
    with Agreement(world, "fmpt.export"), folder.explained("export to", path):
        try:
            if world.rank == 0:
                files.write(draft, _forms(state, dtype), tensors)
                huggingface.write_configs(model, target, dtype)
                os.replace(draft, target / "model.safetensors")
        finally:
            collections.deque(tensors, 0)  # every rank takes part in every gather, even if writing has failed
            draft.unlink(missing_ok=True)
    return target


def _forms(state: State, dtype: torch.dtype) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    """The name, dtype and shape of each tensor in the file, in the order in which `wholes` gives them."""
    layout, template, forms = layout_of(state), template_of(state), {}
    for weight in layout.weights:
        held = layout.buckets[weight.bucket].dtype
        forms[weight.names] = dtype if held.is_floating_point else held, weight.shape
    for first, names in template.saved_buffers.items():
        forms[names] = state.buffers[first].dtype, tuple(state.buffers[first].shape)
    return {huggingface.stored_name(template.index.model, names): form for names, form in forms.items()}
