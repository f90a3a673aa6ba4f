"""Which release of a library is in use, and whether fmpt has been tried with it."""

import re
import sys
from collections.abc import Iterator

from fmpt.model.huggingface import adapters, is_from

# The oldest release that works, and the first major version that has not been tried.
_RANGES = {"transformers": ((4, 46), 6), "peft": ((0, 18), 1)}


def release(library: str) -> tuple[int, ...]:
    """Give the major and minor version of a library that has been imported."""
    numbers = re.findall(r"\d+", sys.modules[library].__version__)
    return tuple(map(int, numbers[:2]))


def is_from_transformers_4(model: object) -> bool:
    """Tell whether `model` is of transformers, in a release before 5."""
    return is_from(model, "transformers") and release("transformers") < (5, 0)


def notes(model: object) -> Iterator[str]:
    """Yield warnings of untried releases, for `step.init`.

    Training needs little of these libraries, so no release is refused.
    """
    used = {"transformers": is_from(adapters.base_of(model), "transformers"), "peft": adapters.is_adapted(model)}
    for library, ((major, minor), untried) in _RANGES.items():
        if used[library] and not (major, minor) <= release(library) < (untried, 0):
            yield (
                f"fmpt.export and weights= may not work with {library} {sys.modules[library].__version__}. Try "
                f'fmpt.export before you train, or run: pip install "{library}>={major}.{minor},<{untried}"'
            )
