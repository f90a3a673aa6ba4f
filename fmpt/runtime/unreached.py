"""Tells of trainable weights that get no gradient. Plain PyTorch leaves them as they are without a word."""

import warnings

from fmpt.errors import listing
from fmpt.state import State

PATIENCE = 2  # updates. After these, a step looks once.


def warn(state: State) -> None:
    counts = state.opt_state["count"].tolist()
    names = [name for name, count in zip(state.master, counts, strict=True) if not count]
    if names and any(counts):
        warnings.warn(
            f"No gradient has reached {listing(names)} in {max(counts)} update(s). If they should learn, look for a "
            "detach, a no_grad, or a reentrant checkpoint whose inputs need no gradient. If the loss does not use "
            "them, freeze them, which also saves their memory.",
            stacklevel=4,
        )
