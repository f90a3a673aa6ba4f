"""What `fmpt.fit` recorded, and its plot."""

from dataclasses import dataclass, field
from typing import Any

from fmpt.errors import ConfigError, listing
from fmpt.tools.table import Report, Reported


@dataclass(frozen=True, repr=False)
class History(Reported):
    """`rows` has one dict of floats a call. `history["loss"]` is one column, from the rows that have it."""

    rows: list[dict[str, float]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: str) -> list[float]:
        if self.rows and key not in self.keys():
            raise KeyError(f"No column {key!r}. There are {listing(self.keys(), 30)}.")
        return [row[key] for row in self.rows if key in row]

    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row))

    def plot(self) -> Any:
        """A matplotlib figure of the loss, gradient norm, loss scale and rate, with skipped steps marked."""
        try:
            from matplotlib import pyplot
        except ImportError:
            raise ConfigError("history.plot needs matplotlib. Install it with: pip install matplotlib") from None
        figure, axes = pyplot.subplots(2, 2, figsize=(9, 5.5), sharex=True, layout="constrained")
        trained = [row for row in self.rows if "skipped" in row]
        applied = [row for row in trained if not row["skipped"]]
        skips = [row["call"] for row in trained if row["skipped"]]
        titles = {"loss": "loss", "grad_norm": "gradient norm", "loss_scale": "loss scale", "lr": "learning rate"}
        for plot, (key, title) in zip(axes.flat, titles.items(), strict=True):
            rows, style = (trained, "steps-mid") if key == "loss_scale" else (applied, "default")
            plot.plot([row["call"] for row in rows], [row[key] for row in rows], drawstyle=style, label="training")
            if skips:
                marks = {"color": "tab:red", "label": "skipped", "transform": plot.get_xaxis_transform()}
                plot.plot(skips, [0.03] * len(skips), "x", **marks)
            plot.set_title(title, loc="left")
            plot.grid(alpha=0.3)
        if checks := [(row["call"], row["validation/loss"]) for row in self.rows if "validation/loss" in row]:
            axes[0, 0].plot(*zip(*checks, strict=True), "o-", color="tab:orange", label="validation")
        axes[0, 0].legend()
        axes[1, 0].set_yscale("log", base=2)
        for plot in axes[1]:
            plot.set_xlabel("call")
            plot.xaxis.get_major_locator().set_params(integer=True)
        pyplot.close(figure)  # or a notebook would show it twice
        return figure

    def _report(self) -> Report:
        columns = {key: self[key] for key in self.keys() if key not in ("call", "skipped")}
        rows = [(key, f"{values[0]:.5g}", f"{values[-1]:.5g}") for key, values in columns.items()]
        return Report(f"History of {len(self)} calls, {sum(self['skipped']):g} skipped", ("", "first", "last"), rows)
