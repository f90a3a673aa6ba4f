"""The arguments of one call of a model, by name."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fmpt.model.huggingface import packed as names
from fmpt.runtime.rows.tokens import LONGEST, OFFSETS

BORDERS = (*OFFSETS, names.DOCUMENT_NUMBERS)  # they say where documents begin, as positions do
OF_THE_PACKED_LAYOUT = (*BORDERS, *LONGEST, names.PLACES_IN_THE_CACHE)


@functools.cache
def parameters_of(forward: Callable[..., Any]) -> tuple[str, ...]:
    """Name the parameters of a class's `forward` after `self`, but for `*args` and `**kwargs`."""
    found = []
    for parameter in list(inspect.signature(forward).parameters.values())[1:]:
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            found.append(parameter.name)
    return tuple(found)


@dataclass(frozen=True)
class Arguments:
    """What a model was called with. `parameters` are those that its `forward` names."""

    values: dict[str, Any]
    parameters: tuple[str, ...]

    def get(self, name: str) -> Any:
        """Give an argument, or None."""
        return self.values.get(name)

    @property
    def name_of_tokens(self) -> str | None:
        """Which argument has the tokens or their embeddings. A model of the user's own may take ids first."""
        for name in names.TOKENS:
            if isinstance(self.get(name), Tensor) and self.get(name).ndim >= 2:
                return name
        for name in self.parameters[:1]:
            first = self.get(name)
            if isinstance(first, Tensor) and first.ndim == 2 and not first.is_floating_point():
                return name
        return None

    @property
    def tokens(self) -> Tensor:
        """The tokens or their embeddings."""
        assert self.name_of_tokens is not None
        return self.values[self.name_of_tokens]

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows, and their length."""
        return self.tokens.shape[0], self.tokens.shape[1]

    @property
    def takes_a_mask(self) -> bool:
        """Whether the model can be told of padding."""
        return names.MASK in self.parameters or self.get(names.MASK) is not None

    def by_token(self) -> dict[str, Tensor]:
        """Give the arguments that have a value for each token, but for the mask and those that describe documents."""
        found = {}
        for name, value in self.values.items():
            if name in (names.POSITIONS, names.MASK, *OF_THE_PACKED_LAYOUT) or names.is_of_media(name):
                continue
            if isinstance(value, Tensor) and value.shape[:2] == self.shape and not names.is_of_another_sequence(name):
                found[name] = value
        return found

    def has_its_own_mask(self) -> bool:
        """Tell whether the caller has said which token sees which."""
        mask = self.get(names.MASK)
        if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2):
            return True
        _, length = self.shape
        for name, value in self.values.items():
            shape = tuple(getattr(value, "shape", ()))
            if "mask" in name and name != names.MASK and shape[-2:] == (length, length) and shape != self.shape:
                return True
        return False

    def without_a_cache(self) -> dict[str, Any]:
        """Give the arguments of a call that neither reads nor fills a cache."""
        values = dict(self.values)
        for name in names.CACHES:
            if values.get(name) is not None:
                values[name] = None
        if names.USE_CACHE in self.parameters or names.USE_CACHE in values:
            values[names.USE_CACHE] = False
        return values
