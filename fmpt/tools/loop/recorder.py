"""Turns metrics into rows one call late, so that reading them never makes a GPU wait."""

import time
from collections.abc import Callable

from tqdm import tqdm

from fmpt.runtime.metrics import Metrics, on_host

Row = dict[str, float]


class Recorder:
    def __init__(self, rows: list[Row], log: Callable[[Row], object] | None) -> None:
        self.rows, self.summary, self._log = rows, "", log
        self._waiting: Callable[[], Row] | None = None
        self._unlogged: Row = {}
        self._clock = time.perf_counter()

    def add(self, call: int, metrics: Metrics, tokens: float) -> None:
        seconds, arriving = time.perf_counter() - self._clock, on_host(metrics)

        def row() -> Row:
            found = {"call": call, **arriving()}
            found["throughput"] = found["weight"] / seconds
            if tokens:
                found["tokens_per_second"] = tokens / seconds
            return found

        self.flush()
        self._waiting = row

    def newest(self) -> Row:
        """The last call's row. On a GPU this waits for that call."""
        if self._waiting:
            row, self._waiting = self._waiting(), None
            self.rows.append(row)
            self._unlogged, self.summary = dict(row), _summary(row)
        return self.rows[-1] if self.rows else {}

    def amend(self, call: int, scores: Row) -> None:
        if self.newest().get("call") != call:  # a resumed run has lost its history
            self.rows.append({"call": call})
        self.rows[-1] |= scores
        self._unlogged |= {"call": call, **scores}

    def flush(self) -> None:
        """Log what has not been logged, and start the clock for the next call."""
        self.newest()
        row, self._unlogged, self._clock = self._unlogged, {}, time.perf_counter()
        if row and self._log:
            self._log(row)


def _summary(row: Row) -> str:
    speed = f"{tqdm.format_sizeof(row['throughput'])} items/s"
    if "tokens_per_second" in row:
        speed = f"{tqdm.format_sizeof(row['tokens_per_second'])} tokens/s"
    return f"loss={row['loss']:.4g} scale={row['loss_scale']:g} lr={row['lr']:.2g} {speed}"
