"""Reports that print as text, and as a table in a notebook."""

import html
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Report:
    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()

    def __repr__(self) -> str:
        rows = [[_printable(cell) for cell in row] for row in ([self.header] if self.header else []) + list(self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([_printable(self.title), *lines, *map(_printable, self.notes)])

    def _repr_html_(self) -> str:
        def line(tag: str, row: Sequence[str]) -> str:
            return "<tr>" + "".join(f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in row) + "</tr>"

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
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def size_text(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.2f} TiB"
