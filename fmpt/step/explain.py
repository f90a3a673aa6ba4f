"""Turns what torch says of devices and dtypes inside a model into what the user of fmpt can do about it."""

import re

from fmpt._compat import ADDRESS_WAS_FORBIDDEN
from fmpt.errors import Error, ModelError, listing
from fmpt.state import State, layout_of, template_of

_DOUBLE = re.compile("double|float64", re.IGNORECASE)


def explained(error: RuntimeError, state: State) -> Exception:
    """Give an error that names the remedy, or the same one if none is known."""
    text = str(error)
    doubles = template_of(state).doubles
    if isinstance(error, Error):
        return error
    if "on the same device" in text:
        error.add_note(
            "fmpt moves the model, the batch and a step's further arguments to the GPU. Pass any other tensor as such "
            "an argument, and another model as a state: step(state, batch, tensor, step.init(teacher))."
        )
    elif any(words in text for words in ADDRESS_WAS_FORBIDDEN) and layout_of(state).fetches:
        return ModelError(
            "A C++ extension or a storage was asked for the address of a sharded, split or quantised weight outside "
            "any autograd Function, where that has no memory. Pass the weight to the Function that wraps the kernel, "
            "call weight.data_ptr() first, or give the kernel weight.clone()."
        )
    elif doubles and _DOUBLE.search(text):
        return ModelError(
            f"{listing(doubles, 4)} are float64, but a state holds weights in float32, and this model needs more: "
            f"{text}. Call .float() on the model and on its inputs."
        )
    return error
