"""The result of an import: keywords, the Python that would make them, and what was left out."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fmpt import optim
from fmpt.optim.schedules import Rate
from fmpt.report import Report, Reported
from fmpt.runtime.batch import Grouped, Microbatches, require_batches


@dataclass(frozen=True)
class Made:
    """A value, whose `repr` is the call that made it."""

    value: Any
    text: str

    def __repr__(self) -> str:
        return self.text


def made(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Made:
    words = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
    prefix = "fmpt.optim" if function.__module__.startswith(optim.__name__) else "fmpt"
    return Made(function(*args, **kwargs), f"{prefix}.{function.__name__}({', '.join(words)})")


@dataclass(repr=False, eq=False)
class Config(Reported, Mapping[str, Any]):
    """Use it as `build_step(loss_fn, **config)`, and feed the step `config.group(loader)`."""

    path: str
    keywords: dict[str, Any] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)  # keys that cannot change the result
    notes: list[str] = field(default_factory=list)
    micro_batch: int | None = None  # the rows that the loader should give each rank
    schedule: Rate | None = None  # the file's rate, for an optimizer that the script supplies
    drops_remainder: bool = False
    pieces: int = 1  # the microbatches that a pipeline makes of each of the loader's batches

    def __getitem__(self, key: str) -> Any:
        value = self.keywords[key]
        return value.value if isinstance(value, Made) else value

    def __iter__(self) -> Iterator[str]:
        return iter(self.keywords)

    def __len__(self) -> int:
        return len(self.keywords)

    def group(self, loader: Iterable[Any]) -> Iterable[Microbatches]:
        """The loader's batches, as many to an update as the file's own trainer would take."""
        require_batches("loader", loader)
        return Grouped(loader, self["accum"] // self.pieces, self.drops_remainder, self.pieces)

    def source(self) -> str:
        """A program that builds the same step."""
        comments = [*self.notes, *([f"Ignored: {', '.join(self.ignored)}"] if self.ignored else [])]
        arguments = "".join(f"    {key}={value!r},\n" for key, value in self.keywords.items())
        imports = ["import math"] * ("math." in arguments) + ["import fmpt"]
        if names := [name for name in ("cosine", "join", "linear") if f"{name}(" in arguments]:
            imports.append(f"from fmpt.schedules import {', '.join(names)}")
        # A key may hold a line break, and must not end its comment.
        lines = itertools.chain((f"# {ascii(comment)[1:-1]}" for comment in comments), imports)
        return "\n".join(lines) + f"\n\nstep = fmpt.build_step(\n    loss_fn,\n{arguments})"

    def _report(self) -> Report:
        notes = [*self.notes, *([f"Ignored: {', '.join(self.ignored)}."] if self.ignored else [])]
        return Report(f"Config of {self.path}", (), [(key, repr(value)) for key, value in self.keywords.items()], notes)
