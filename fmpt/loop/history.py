"""What `fmpt.fit` records: a row for each step, in memory, on the disk and as a plot.

Metrics become rows one call late, so that reading them never makes a GPU wait. Each start of a run appends to a file
of its own, so a save writes only new rows.
"""

import itertools
import json
import os
import re
import secrets
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fmpt.errors import ConfigError, listing, printable
from fmpt.report import Report, Reported
from fmpt.step.metrics import Metrics, on_host

Row = dict[str, float]
_HELD_OUT_LOSS = re.compile(r"validation(/(?!aux/).+)?/loss")
_NAME = re.compile(r"fmpt-[0-9a-f]{16}-history\.jsonl")


@dataclass(frozen=True, repr=False)
class History(Reported):
    """The metrics of a run.

    `rows` has one dict of floats a call. `history["loss"]` is one column, from the rows that have it.
    """

    rows: list[dict[str, float]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: str) -> list[float]:
        if self.rows and key not in self.keys():
            raise KeyError(f"No column {key!r}. There are {listing(self.keys(), 30)}.")
        return [row[key] for row in self.rows if key in row]

    def keys(self) -> list[str]:
        """List the columns, in the order in which they first appear."""
        return list(dict.fromkeys(itertools.chain.from_iterable(self.rows)))

    def plot(self) -> Any:
        """Draw a matplotlib figure of the loss, gradient norm, loss scale and rate, with skipped steps marked."""
        try:
            from matplotlib import pyplot
        except ImportError:
            raise ConfigError("history.plot needs matplotlib. Install it with: pip install matplotlib") from None
        figure, axes = pyplot.subplots(2, 2, figsize=(9, 5.5), sharex=True, layout="constrained")
        trained = self._having("skipped")
        applied = History([row for row in trained.rows if not row["skipped"]])
        skips = [row["call"] for row in trained.rows if row["skipped"]]
        titles = {"loss": "loss", "grad_norm": "gradient norm", "loss_scale": "loss scale", "lr": "learning rate"}
        for plot, (key, title) in zip(axes.flat, titles.items(), strict=True):
            if key == "loss_scale":
                plot.plot(trained["call"], trained[key], drawstyle="steps-mid", label="training")
            else:
                plot.plot(applied["call"], applied[key], label="training")
            if skips:
                marks = {"color": "tab:red", "label": "skipped", "transform": plot.get_xaxis_transform()}
                plot.plot(skips, [0.03] * len(skips), "x", **marks)
            plot.set_title(title, loc="left")
            plot.grid(alpha=0.3)
        for number, key in enumerate(filter(_HELD_OUT_LOSS.fullmatch, self.keys()), 1):
            validated = self._having(key)
            axes[0, 0].plot(
                validated["call"], validated[key], "o-", color=f"C{number}", label=key.removesuffix("/loss")
            )
        axes[0, 0].legend()
        axes[1, 0].set_yscale("log", base=2)
        for plot in axes[1]:
            plot.set_xlabel("call")
            plot.xaxis.get_major_locator().set_params(integer=True)
        pyplot.close(figure)  # or a notebook would show it twice
        return figure

    def _having(self, key: str) -> "History":
        return History([row for row in self.rows if key in row])

    def _report(self) -> Report:
        rows = []
        for key in self.keys():
            if key not in ("call", "skipped"):
                values = self[key]
                rows.append((key, f"{values[0]:.5g}", f"{values[-1]:.5g}"))
        skipped = sum(self._having("skipped")["skipped"])
        return Report(f"History of {len(self)} calls, {skipped:g} skipped", ("", "first", "last"), rows)


class Recorder:
    """Turns each call's metrics into a row, and gives the rows to `log`."""

    def __init__(self, rows: list[Row], log: Callable[[Row], object] | None) -> None:
        self.rows = rows
        self.summary = ""  # of the newest row, for the progress bar
        self._log = log
        self._waiting: Callable[[], Row] | None = None
        self._unlogged: Row = {}
        self._clock = time.perf_counter()

    def add(self, call: int, metrics: Metrics, tokens: float) -> None:
        """Take a call's metrics without waiting for them, and log the row of the call before."""
        seconds = time.perf_counter() - self._clock
        arriving = on_host(metrics)

        def row() -> Row:
            found = {"call": call, **arriving()}
            found["throughput"] = found["weight"] / seconds
            if tokens:
                found["tokens_per_second"] = tokens / seconds
            return found

        try:
            self.flush()
        finally:
            self._waiting = row

    def newest(self) -> Row:
        """Give the last call's row. On a GPU this waits for that call."""
        if self._waiting:
            row = self._waiting()
            self._waiting = None
            self.rows.append(row)
            self._unlogged = dict(row)
            self.summary = _summary(row)
        return self.rows[-1] if self.rows else {}

    def amend(self, call: int, scores: Row) -> None:
        """Add a validation's scores to the row of `call`."""
        if self.newest().get("call") != call:  # a resumed run has lost its history
            self.rows.append({"call": call})
        self.rows[-1] |= scores
        self._unlogged |= {"call": call, **scores}

    def flush(self) -> None:
        """Log what has not been logged, and start the clock for the next call."""
        self.newest()
        row = self._unlogged
        self._unlogged = {}
        self._clock = time.perf_counter()
        if row and self._log:
            log, self._log = self._log, None  # one that has raised is not called again while the run is saved
            log(row)
            self._log = log


def _summary(row: Row) -> str:
    speed = f"{tqdm.format_sizeof(row['throughput'])} items/s"
    if "tokens_per_second" in row:
        speed = f"{tqdm.format_sizeof(row['tokens_per_second'])} tokens/s"
    return f"loss={row['loss']:.4g} scale={row['loss_scale']:g} lr={row['lr']:.2g} {speed}"


class Journal:
    """The history on the disk, as files of JSON lines.

    `lengths` has, for each file in order, the bytes that belong to the run. A killed run may have written more.
    """

    def __init__(self, root: Path, lengths: dict[str, int]) -> None:
        self.root = root
        self.lengths = dict(lengths)
        self._name = f"fmpt-{secrets.token_hex(8)}-history.jsonl"
        self._written = 0

    def read(self, calls: int) -> list[Row]:
        """Give the rows of the first `calls` calls. A damaged file is left out, with a warning."""
        rows: dict[float, Row] = {}
        for name, length in list(self.lengths.items()):
            try:
                if not _NAME.fullmatch(name):
                    raise ValueError("it is not a name that fit gives")
                data = (self.root / name).read_bytes()[:length]
                if len(data) < length:
                    raise ValueError("it is cut short")
                rows |= {row["call"]: row for row in map(json.loads, data.splitlines()) if row["call"] <= calls}
            except (OSError, ValueError, KeyError, TypeError) as error:
                del self.lengths[name]
                lost = printable(f"{self.root / name}: {error}")
                warnings.warn(f"The run goes on without its history in {lost}.", stacklevel=2)
        self._written = len(rows)
        return [rows[call] for call in sorted(rows)]

    def write(self, rows: list[Row]) -> None:
        """Append the new rows. The last one that was written may have gained scores since, so it is written again."""
        with open(self.root / self._name, "a") as file:
            for row in rows[max(self._written - 1, 0) :]:
                file.write(json.dumps(row) + "\n")
            file.flush()
            os.fsync(file.fileno())
            self.lengths[self._name] = file.tell()
            self._written = len(rows)
