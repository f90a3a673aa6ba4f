"""The rows of a batch: which part of each leaf belongs to which, cuts between them, and joins.

A few names of leaves, such as `cu_seq_lens_q` and `image_grid_thw`, are a format for batches that transformers, TRL and
flash-attn share. They are read here, since a batch is cut where no model is at hand.
"""

from fmpt.errors import Uncuttable
from fmpt.runtime.rows.counting import rows
from fmpt.runtime.rows.cutting import cut, has_movable_rows, take
from fmpt.runtime.rows.joining import join
from fmpt.runtime.rows.leaves import row_count

__all__ = ["Uncuttable", "cut", "has_movable_rows", "join", "row_count", "rows", "take"]
