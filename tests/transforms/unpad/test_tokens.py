"""The prefix tree, attention on it, and how rows are dealt to microbatches."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fmpt
from fmpt.transforms.unpad.attention import Unfit, attend_to_rows, by_row, by_token
from fmpt.transforms.unpad.tokens import Tokens
from tests import alike, models

CPU = torch.device("cpu")
rows_of_words = st.lists(st.lists(st.integers(0, 2), min_size=5, max_size=5), min_size=1, max_size=6).filter(
    lambda rows: any(map(any, rows))
)


def tokens_of(rows, is_shuffled=False):
    ids = np.array(rows)
    return Tokens(ids != 0, ids * 8 + np.arange(ids.shape[1]), CPU, is_shuffled)


@given(rows_of_words, st.booleans())
def test_positions_have_one_token_just_if_their_prefixes_are_equal(rows, is_shuffled):
    tokens, by_prefix = tokens_of(rows, is_shuffled), {}
    for row, words in enumerate(rows):
        for at in np.flatnonzero(words):
            by_prefix.setdefault(tuple(words[: at + 1]), set()).add(tokens.numbers[row, at])
    assert all(len(numbers) == 1 for numbers in by_prefix.values())
    assert len(set.union(*by_prefix.values())) == len(by_prefix) == tokens.count


@given(rows_of_words, st.integers(1, 5), st.booleans())
def test_attention_on_the_tree_is_attention_on_the_rows(rows, window, is_additive):
    tokens, places = tokens_of(rows, is_shuffled=True), torch.arange(5)
    behind = places[:, None] - places
    mask = (behind >= 0) & (behind < window) & torch.tensor(tokens.kept)[:, None, None]
    if is_additive:
        mask = (-0.3 * behind).where(mask, -torch.inf)
    operands = torch.randn(3, 1, 2, tokens.length, 4, generator=torch.Generator().manual_seed(0))
    got = tokens.unpack(by_token(attend_to_rows(tokens, *operands, mask)))
    want = F.scaled_dot_product_attention(*(by_row(tokens.unpack(by_token(x)), len(rows)) for x in operands), mask)
    torch.testing.assert_close(got[tokens.kept.ravel()], by_token(want)[tokens.kept.ravel()])


@pytest.mark.parametrize("rows", [[[1, 2, 1], [1, 1, 1]], [[1, 0, 0], [2, 2, 2]]], ids=["a later token", "a hole"])
def test_attention_that_sees_too_much_is_unfit(rows):
    tokens = tokens_of(rows)
    with pytest.raises(Unfit):
        attend_to_rows(tokens, *torch.zeros(3, 1, 2, tokens.length, 4))


def test_a_gpu_gets_few_lengths():
    kept = [np.arange(4096)[None] < count for count in range(2048, 4096, 7)]
    lengths = np.array([Tokens(each, None, torch.device("cuda")).length for each in kept])
    assert len(set(lengths)) <= 17 and not (lengths % 64).any()


def microbatches_seen(batch, **keywords):
    seen = []

    def loss_fn(model, batch):
        seen.append(batch["input_ids"])
        return models.own_loss(model, batch)

    step = fmpt.build_step(loss_fn, **keywords)
    step(step.init(models.llama()), batch)
    return seen[-2:]


def test_rows_that_begin_alike_come_together_where_fmpt_cuts(always_pays):
    batch = {key: leaf[[0, 3, 1, 4, 5, 2]] for key, leaf in alike.groups().items()}
    for ids in microbatches_seen(batch, accum=2):
        assert ids.shape == (3, 12) and (ids[:, :4] == ids[0, :4]).all()
    own = fmpt.Microbatches({key: leaf[start : start + 3] for key, leaf in batch.items()} for start in (0, 3))
    assert torch.equal(torch.cat(microbatches_seen(own)), batch["input_ids"])


def test_microbatches_get_equal_work(always_pays):
    counts = [int((ids != 0).sum()) for ids in microbatches_seen(alike.groups((9, 8, 2, 1), (1,)), accum=2)]
    assert counts == [12, 12]


def test_a_tiny_model_is_left_alone_and_the_report_says_why():
    step = fmpt.build_step(models.own_loss)
    step(step.init(models.llama()), alike.groups())
    assert not alike.savings(step) and "would not pay" in repr(step)
    assert (
        alike.share_of_the_work(models.llama(hidden_size=256, intermediate_size=512), models.own_loss, alike.groups())
        < 0.6
    )
