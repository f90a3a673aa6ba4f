import dataclasses

import numpy as np
import pytest
import torch
from transformers import BatchEncoding

import fmpt
from fmpt.runtime.rows import cut


@dataclasses.dataclass(frozen=True)
class Sample:
    x: torch.Tensor


def test_rows_are_cut_and_other_leaves_go_whole():
    rows = torch.arange(5)
    batch = BatchEncoding({"z": rows, "text": list("abcde"), "scale": torch.tensor(2), "flag": None})
    batch["more"] = (Sample(rows), np.arange(5), tuple("abcde"), "name")
    first, second = cut(batch, 2, range(2))
    assert type(second) is BatchEncoding and list(second) == list(batch) and len(batch["z"]) == 5
    assert (first["z"].tolist(), second["text"], second["scale"], second["flag"]) == ([0, 1, 2], ["d", "e"], 2, None)
    sample, array, words, name = second["more"]
    assert (sample.x.tolist(), array.tolist(), words, name) == ([3, 4], [3, 4], ("d", "e"), "name")
    assert [len(piece) for piece in cut(rows[:2], 4, range(4))] == [1, 1, 0, 0]


def test_a_batch_is_not_cut_by_guess():
    uneven = {"ids": torch.ones(2), "patches": torch.ones(6)}
    assert cut(uneven, 1, [0]) == [uneven]
    for batch in (uneven, {"n": 3}):
        with pytest.raises(fmpt.BatchError, match="Microbatches"):
            cut(batch, 2, [0])


def test_count_tokens_and_group():
    batch = {"y": torch.tensor([[1, 2, -100], [-100, 3, 4]])}
    assert (fmpt.count_tokens(batch, "y"), fmpt.count_tokens(batch, "y", shift=False)) == (3, 4)
    with pytest.raises(fmpt.BatchError, match=r"among batch\['y'\]"):
        fmpt.count_tokens(batch)
    groups = fmpt.group([1, 2, 3], 2)
    assert len(groups) == 2 and [list(g) for g in groups] == [list(g) for g in groups] == [[1, 2], [3]]
