"""The rows of a batch: which part of each leaf belongs to which, and cuts between them."""

from fmpt.errors import Uncuttable
from fmpt.runtime.rows.cutting import cut, row_count, rows, take

__all__ = ["Uncuttable", "cut", "row_count", "rows", "take"]
