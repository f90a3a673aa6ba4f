"""The result of an import: keywords, the Python that would make them, and what was left out."""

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
    """Call one of fmpt's public functions, and keep the text of that call with its result."""
    value = function(*args, **kwargs)  # first, since it refuses what would be too large to write
    words = [repr(arg) for arg in args]
    words += [f"{key}={value!r}" for key, value in kwargs.items()]
    prefix = "fmpt.optim" if function.__module__.startswith(optim.__name__) else "fmpt"
    return Made(value, f"{prefix}.{function.__name__}({', '.join(words)})")


@dataclass(repr=False, eq=False)
class Config(Reported, Mapping[str, Any]):
    """The keywords that a config file stands for.

    Use it as `build_step(loss_fn, **config)`, and feed the step `config.group(loader)`.
    """

    path: str
    keywords: dict[str, Any] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)  # keys that cannot change the result
    notes: list[str] = field(default_factory=list)
    micro_batch: int | None = None  # the rows that the loader should give each rank
    schedule: Rate | None = None  # the file's rate, where the file alone decides it
    stated: dict[str, Any] = field(default_factory=dict)  # the values that the file itself has, by dotted key
    pieces: int = 1  # the microbatches that a pipeline makes of each of the loader's batches

    def __getitem__(self, key: str) -> Any:
        value = self.keywords[key]
        return value.value if isinstance(value, Made) else value

    def __iter__(self) -> Iterator[str]:
        return iter(self.keywords)

    def __len__(self) -> int:
        return len(self.keywords)

    @property
    def batches(self) -> int:
        """How many of the loader's batches make one update."""
        return self["accum"] // self.pieces

    def group(self, loader: Iterable[Any]) -> Iterable[Microbatches]:
        """Group the loader's batches, as many to an update as the file's own trainer would take.

        An epoch's last few are left out, since that trainer makes no update of fewer.
        """
        require_batches("loader", loader)
        return Grouped(loader, self.batches, drop_last=True, pieces=self.pieces)

    def source(self) -> str:
        """Write a program that builds the same step."""
        comments = list(self.notes)
        if self.ignored:
            comments.append(f"Ignored: {', '.join(self.ignored)}")
        # A key may hold a line break, and must not end its comment.
        lines = [f"# {ascii(comment)[1:-1]}" for comment in comments]
        arguments = "".join(f"    {key}={value!r},\n" for key, value in self.keywords.items())
        if "math." in arguments:
            lines.append("import math")
        lines.append("import fmpt")
        if names := [name for name in ("cosine", "join", "linear") if f"{name}(" in arguments]:
            lines.append(f"from fmpt.schedules import {', '.join(names)}")
        return "\n".join(lines) + f"\n\nstep = fmpt.build_step(\n    loss_fn,\n{arguments})"

    def _report(self) -> Report:
        notes = list(self.notes)
        if self.ignored:
            notes.append(f"Ignored: {', '.join(self.ignored)}.")
        rows = [(key, repr(value)) for key, value in self.keywords.items()]
        return Report(f"Config of {self.path}", rows=rows, notes=notes)
