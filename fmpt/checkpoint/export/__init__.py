"""`fmpt.export`: a folder that `from_pretrained` reads as the model that was exported, whatever it held before."""

import os
import signal
import warnings
from pathlib import Path

import torch

from fmpt.checkpoint.export.adapter import write_adapter
from fmpt.checkpoint.export.draft import Draft
from fmpt.checkpoint.export.model import write_model
from fmpt.checkpoint.whole import check_dtype
from fmpt.errors import ConfigError, listing, printable, require_flag, require_path
from fmpt.model.huggingface import adapters
from fmpt.runtime.interrupts import held
from fmpt.sharding.comm.vote import Vote
from fmpt.state import State, conformed, layout_of, require_state, template_of


def export(state: State, path: str | os.PathLike, dtype: torch.dtype = torch.float32, *, merge: bool = False) -> Path:
    """Write into the folder `path` what the model's `save_pretrained` would, or else model.safetensors. Collective.

    For a PEFT model that is the adapter, with whatever has changed in its base. With `merge`, it is the base model with
    the active adapters merged in. Older files that a reader would mix with these are moved into a subfolder.
    """
    world = layout_of(require_state(state, "fmpt.export")).mesh.world
    model = template_of(state).index.model
    sigterm_kills = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    with held(termination=sigterm_kills):
        with Vote(world, "fmpt.export") as vote:
            check_dtype(dtype)
            _check_merge(model, merge)
            state = conformed(state)
            target = require_path("path", path)
            vote.same = f"merge={merge}"
        with Draft(world, target, stops_at_sigterm=sigterm_kills) as draft:
            if adapters.is_adapted(model) and not merge:
                older = write_adapter(state, draft, dtype)
            else:
                older = write_model(state, draft, dtype, merge)
            aside = draft.commit(older)
    if aside is not None:
        moved = f"{listing(older.in_the_way, 4)} to {printable(str(aside))}"
        warnings.warn(f"fmpt.export has moved {moved}, since a reader would mix them with the export.", stacklevel=2)
    return target


def _check_merge(model: object, merge: bool) -> None:
    require_flag("merge", merge)
    if not merge:
        return
    if not adapters.is_adapted(model):
        raise ConfigError("merge=True merges a PEFT adapter into its base, and this model has none. Leave it out.")
    if cause := adapters.why_not_merged(model):
        raise ConfigError(f"merge=True is not possible: {cause}. Leave it out to export the adapter.")
