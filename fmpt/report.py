"""Reports that print as text, and as a table in a notebook."""

import html
from collections.abc import Sequence
from dataclasses import dataclass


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
        rows = [list(map(_printable, row)) for row in table]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([_printable(self.title), *lines, *map(_printable, self.notes)])

    def _repr_html_(self) -> str:
        def line(tag: str, row: Sequence[str]) -> str:
            cells = "".join(f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in row)
            return f"<tr>{cells}</tr>"

        head = f"<thead>{line('th', self.header)}</thead>" if self.header else ""
        body = "".join(line("td", row) for row in self.rows)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        # The classes keep a notebook from reading dollar signs in a user's names as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(self.title)}</b>'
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


def _printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def size_text(nbytes: float) -> str:
    """Write a number of bytes in the largest unit that it fills."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            decimals = 0 if unit == "B" else 1
            return f"{nbytes:.{decimals}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.2f} TiB"
