"""Reports that print as text, and as a table in a notebook."""

import html
from collections.abc import Sequence
from dataclasses import dataclass

from fmpt.errors import printable


@dataclass(frozen=True, repr=False)
class Report:
    """A title, a table, and notes below it."""

    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()

    def __repr__(self) -> str:
        table = list(self.rows)
        if self.header:
            table.insert(0, self.header)
        rows = [list(map(printable, row)) for row in table]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([printable(self.title), *lines, *map(printable, self.notes)])

    def _repr_html_(self) -> str:
        def line(tag: str, row: Sequence[str]) -> str:
            cells = "".join(f'<{tag} style="text-align:left">{_as_html(cell)}</{tag}>' for cell in row)
            return f"<tr>{cells}</tr>"

        head = f"<thead>{line('th', self.header)}</thead>" if self.header else ""
        body = "".join(line("td", row) for row in self.rows)
        notes = "".join(f"<p>{_as_html(note)}</p>" for note in self.notes)
        # The classes keep a notebook from reading dollar signs in a user's names as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{_as_html(self.title)}</b>'
            f"<table>{head}<tbody>{body}</tbody></table>{notes}</div>"
        )


class Reported:
    """Prints as its report."""

    __slots__ = ()

    def _report(self) -> Report:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self._report())

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()


def _as_html(text: str) -> str:
    return html.escape(printable(text))


def size_text(nbytes: float) -> str:
    """Write a number of bytes in the largest unit that it fills."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            decimals = 0 if unit == "B" else 1
            return f"{nbytes:.{decimals}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.2f} TiB"
