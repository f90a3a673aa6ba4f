"""A run's history on the disk. Each start of the run appends to a file of its own, so a save writes only new rows."""

import json
import os
import re
import secrets
import warnings
from pathlib import Path

from fmpt.tools.loop.recorder import Row

_NAME = re.compile(r"fmpt-[0-9a-f]{16}-history\.jsonl")


class Journal:
    """`lengths` has, for each file in order, the bytes that belong to the run. A killed run may have written more."""

    def __init__(self, root: Path, lengths: dict[str, int]) -> None:
        self.root, self.lengths = root, dict(lengths)
        self._name, self._written = f"fmpt-{secrets.token_hex(8)}-history.jsonl", 0

    def read(self) -> list[Row]:
        rows: dict[float, Row] = {}
        for name, length in list(self.lengths.items()):
            try:
                if not _NAME.fullmatch(name):
                    raise ValueError("it is not a name that fit gives")
                data = (self.root / name).read_bytes()[:length]
                if len(data) < length:
                    raise ValueError("it is cut short")
                rows |= {row["call"]: row for row in map(json.loads, data.splitlines())}
            except (OSError, ValueError, KeyError, TypeError) as error:
                del self.lengths[name]
                warnings.warn(f"The run goes on without its history in {self.root / name}: {error}.", stacklevel=2)
        self._written = len(rows)
        return list(rows.values())

    def write(self, rows: list[Row]) -> None:
        """The last row that was written may have gained scores since, so it is written again."""
        with open(self.root / self._name, "a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows[max(self._written - 1, 0) :])
            file.flush()
            os.fsync(file.fileno())
            self.lengths[self._name], self._written = file.tell(), len(rows)
