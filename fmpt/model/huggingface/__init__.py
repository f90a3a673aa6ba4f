"""All that knows of transformers, PEFT and diffusers. None of them is imported for a model that is not theirs.

Only the names that say where a batch's rows lie are elsewhere, in `runtime/rows/`.
"""


def is_from(value: object, library: str) -> bool:
    """Tell whether the class of `value`, or one of its bases, is that library's."""
    return any(base.__module__.startswith(f"{library}.") for base in type(value).__mro__)
