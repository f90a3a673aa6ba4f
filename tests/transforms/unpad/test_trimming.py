"""`unpad` cuts padding and nothing else."""

import itertools
import warnings

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fmpt
from fmpt.model.index import ModelIndex
from fmpt.step.step import recipe_of
from tests import models
from tests.oracle import TOLERANCE, law_on, obeys_law
from tests.ranks import on
from tests.transforms.amp.test_regions import t5

PAD = 1


def padded(lengths, width=None, left=False, seed=0):
    width = width or max(lengths)
    ids = torch.randint(3, models.VOCABULARY, (len(lengths), width), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(width) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if left else mask
    return {"input_ids": ids.where(mask, PAD), "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def regrouped(pieces, model=None, **options):
    recipe = recipe_of(fmpt.build_step(len, fmpt.unpad(**options)))
    return recipe.microbatches(ModelIndex(model or nn.Linear(1, 1)), fmpt.Microbatches(pieces))


def shapes(pieces, key="input_ids"):
    return [tuple(piece[key].shape) for piece in pieces]


def rows_of(pieces):
    """Each row's tokens and labels with their positions, and its other leaves."""
    found = []
    for piece in pieces:
        assert (piece["input_ids"] == PAD).equal(piece["attention_mask"] == 0)
        for ids, labels, name in zip(piece["input_ids"].tolist(), piece["labels"].tolist(), piece["name"], strict=True):
            found.append((name, [each for each in enumerate(zip(ids, labels, strict=True)) if each[1] != (PAD, -100)]))
    return sorted(found)


@given(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=3), min_size=1, max_size=3), st.booleans())
def test_every_row_arrives_once_in_the_fewest_positions(lengths, left):
    pieces = [padded(each, max(each) + (not left), left, seed) for seed, each in enumerate(lengths)]
    pieces = [{**piece, "name": [f"{at}.{row}" for row in range(len(lengths[at]))]} for at, piece in enumerate(pieces)]
    got, largest = regrouped(pieces), max(rows * width for rows, width in shapes(pieces))
    assert rows_of(got) == rows_of(pieces) and len(got) == len(pieces)
    assert max(rows * width for rows, width in shapes(got)) <= largest
    if left:
        last = [bool(piece["attention_mask"][:, -1].all()) or piece["attention_mask"][:, 0].all() for piece in got]
        assert all(last)
        return
    falling, best = sorted(itertools.chain(*lengths), reverse=True), []
    for borders in itertools.combinations(range(1, len(falling)), len(pieces) - 1):
        sizes = [falling[start] * (stop - start) for start, stop in itertools.pairwise([0, *borders, len(falling)])]
        best += [sum(sizes)] * (max(sizes) <= largest)
    assert not best or sum(rows * width for rows, width in shapes(got)) == min(best)


@pytest.mark.any_device
@pytest.mark.parametrize(("ranks", "settings"), [(1, {"accum": 6}), (2, {"accum": 2, "zero": 3, "amp": "bf16"})])
def test_the_gradient_is_the_same(ranks, settings):
    batches = [padded([3, 12, 5, 2, 9, 4, 7, 2], 14), padded([3, 12, 5, 9, 7], left=True)]
    law_on(ranks, models.gpt2, models.own_loss, batches, unpad=True, fuse=True, weight=fmpt.count_tokens, **settings)


@pytest.mark.parametrize(("unpad", "has_another_kernel"), [(True, True), (False, True), (True, False)])
def test_attention_leaves_cudnn_which_would_plan_for_each_new_shape(unpad, has_another_kernel):
    flags, seen = torch.backends.cuda, []

    def loss_fn(model, batch):
        seen.append(flags.cudnn_sdp_enabled())
        return models.own_loss(model, batch)

    step, kinds = fmpt.build_step(loss_fn, unpad=unpad), nn.attention.SDPBackend
    allowed = [kinds.MATH, kinds.CUDNN_ATTENTION] + [kinds.EFFICIENT_ATTENTION] * has_another_kernel
    with nn.attention.sdpa_kernel(allowed):
        step(step.init(models.gpt2()), padded([3, 5]))
        assert set(seen) == {not (unpad and has_another_kernel)} and flags.cudnn_sdp_enabled()


def test_a_classifier_finds_its_last_token_in_rows_that_have_grown():
    def run():
        torch.manual_seed(0)
        model = transformers.LlamaForSequenceClassification(models.llama().config)
        model.config.pad_token_id = PAD
        pieces = [padded(each) | {"labels": torch.tensor([0, 1])} for each in ([3, 2], [9, 4], [2, 8])]
        assert shapes(regrouped(pieces)) == [(2, 9), (2, 4), (2, 2)]
        step = fmpt.build_step(models.own_loss, unpad=True)
        got = step.gradients(step.init(model), fmpt.Microbatches(pieces)).values
        sum(models.own_loss(model, piece) / 3 for piece in pieces).backward()
        for name, weight in model.named_parameters():
            torch.testing.assert_close(got[name], weight.grad, rtol=TOLERANCE[None], atol=1e-6)

    on(1, run)


def test_a_position_with_a_label_stays():
    batch = padded([3, 4], 9)
    batch["labels"][0, 6] = 5
    assert shapes(regrouped([batch])) == [(2, 7)]
    assert shapes(regrouped([{**batch, "labels": batch["input_ids"]}])) == [(2, 9)]


def test_a_decoders_leaves_are_not_cut():
    batch = padded([3, 4], 9)
    for model, more in [(t5(), {}), (None, {"decoder_input_ids": batch["input_ids"]})]:
        (got,) = regrouped([batch | more], model)
        assert {key: leaf.shape[1] for key, leaf in got.items()} == dict.fromkeys([*more, "labels"], 9) | {
            "input_ids": 4,
            "attention_mask": 4,
        }
    weight = lambda batch: fmpt.count_tokens(batch, shift=False)  # noqa: E731
    batch = padded([3, 7, 2, 5], 9) | {"labels": padded([9, 2, 8, 4], seed=1)["labels"]}
    law_on(1, t5, models.own_loss, [batch], unpad=True, accum=2, weight=weight)


def test_an_unknown_leaf_is_cut_only_if_its_padding_shows_or_it_is_named():
    batch = padded([3, 4], 9)
    assert shapes(regrouped([batch | {"importance": batch["attention_mask"] * 0.5}]), "importance") == [(2, 4)]
    for leaf in (
        torch.rand(2, 9),
        torch.zeros(2, 9, 9),
        torch.zeros(2, 5, 9),
        torch.ones(2, 9),
        torch.zeros(2, 8),
        torch.arange(9),
        np.zeros((2, 9)),
    ):
        with pytest.warns(UserWarning, match=r"left a microbatch as it was: batch\['extra'\]"):
            assert shapes(regrouped([batch | {"extra": leaf}])) == [(2, 9)]
    with warnings.catch_warnings(action="error"):
        assert shapes(regrouped([batch | {"extra": torch.rand(2, 9)}], along=["extra"]), "extra") == [(2, 4)]


def test_a_completion_that_is_counted_from_the_right_keeps_its_place():
    with pytest.warns(UserWarning, match="completion_mask"):
        assert shapes(regrouped([padded([3, 4], 9) | {"completion_mask": torch.ones(2, 4)}])) == [(2, 9)]


def test_rows_stay_where_they_are_if_they_are_paired_or_have_a_list_beside_them():
    first, second = padded([3, 8], 9), padded([2, 7], 9)
    assert shapes(regrouped([first, second], regroup=False)) == [(2, 8), (2, 7)]
    assert shapes(regrouped([each | {"rewards": [1, 0]} for each in (first, second)])) == [(2, 8), (2, 7)]


def test_microbatches_that_cannot_be_mixed_are_only_cut():
    first, second = padded([3, 8], 9), padded([2, 7], 9)
    for differing in ({"patches": torch.ones(5, 3)}, {"task": 1}):
        assert shapes(regrouped([first | differing, second | dict.fromkeys(differing, 2)])) == [(2, 8), (2, 7)]
    assert shapes(regrouped([padded([8]), padded([3]), padded([5])])) == [(1, 8), (1, 3), (1, 5)]


def test_a_batch_without_a_mask_draws_a_warning():
    step = fmpt.build_step(models.mse, unpad=True)
    with pytest.warns(UserWarning, match="saves nothing: the batch has no one 'attention_mask'"):
        step(step.init(models.mlp()), models.points(1)[0])
    batch = padded([3, 4], 9)
    assert shapes(
        regrouped([{"ids": batch["input_ids"], "live": batch["attention_mask"] > 0}], mask="live"), "ids"
    ) == [(2, 4)]


def test_check_tells_of_a_loss_that_reads_the_padding():
    def loss_fn(model, batch):
        return model(batch["input_ids"]).square().mean()

    report = fmpt.check(fmpt.build_step(loss_fn, unpad=True), nn.Embedding(models.VOCABULARY, 3), padded([3, 4], 9))
    assert report.ok and "keeps its padding" in repr(report)


def test_fit_counts_tokens():
    step, rows = fmpt.build_step(models.own_loss, weight=fmpt.count_tokens), []
    fmpt.fit(step, step.init(models.gpt2()), [padded([3, 4], 9)], progress=False, log=rows.append)
    assert rows[0]["tokens_per_second"] / rows[0]["throughput"] == pytest.approx(7 / 5)


class Reading(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.embed, self.mix, self.how = nn.Embedding(models.VOCABULARY, 4), nn.Conv1d(4, 4, 3, padding=1), how

    def forward(self, ids, mask):
        h = self.embed(ids)
        if self.how == "a convolution":
            h = self.mix(h.transpose(1, 2)).transpose(1, 2)
        if self.how == "the last position":
            return h[:, -1].square().mean()
        losses = h.square().mean(2) * mask
        return losses.mean() if self.how == "a mean over all positions" else losses.sum() / mask.sum()


@pytest.mark.parametrize("how", ["nothing", "a convolution", "the last position", "a mean over all positions"])
def test_padding_that_is_read_stays(how):
    widths = []

    def loss_fn(model, batch):
        widths.append(batch["input_ids"].shape[1])
        return model(batch["input_ids"], batch["attention_mask"])

    with warnings.catch_warnings(record=True, action="always") as caught:
        obeys_law(lambda: Reading(how), loss_fn, [padded([8, 2, 7, 3], 12)] * 2, unpad=True, accum=2, decay=0)
    assert sum("keeps its padding" in str(warning.message) for warning in caught) == (how != "nothing")
    assert widths[-4:-2] == ([8, 3] if how == "nothing" else [12, 12])  # the last two are plain PyTorch's


def test_pairs_are_trimmed_and_stay_together():
    def loss_fn(model, batch):
        widths.append(batch["input_ids"].shape[1])
        chosen, rejected = (model(batch["input_ids"]).sum(2) * batch["attention_mask"]).sum(1).chunk(2)
        return (chosen - rejected).sigmoid().mean()

    widths, model, pieces = [], nn.Embedding(models.VOCABULARY, 4), [padded([8, 2], 12), padded([3, 7], 12)]
    step = fmpt.build_step(loss_fn, unpad=True)
    grads = step.gradients(step.init(model), fmpt.Microbatches(pieces))
    assert widths[-2:] == [8, 7]
    (sum(loss_fn(model, piece) for piece in pieces) / 2).backward()
    torch.testing.assert_close(grads.values["weight"], model.weight.grad)
