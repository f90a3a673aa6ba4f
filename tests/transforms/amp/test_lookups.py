"""A row that a batch reads thousands of times must get the sum of all its gradients, also from a 16-bit weight."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fmpt
from fmpt.transforms.amp import rules
from fmpt.transforms.amp.rules import autocast_rules
from tests import models
from tests.oracle import obeys_law
from tests.ranks import on

LOOKUPS = {
    "embedding": lambda w, ids: F.embedding(ids, w),
    "sparse, padded, int32": lambda w, ids: F.embedding(ids.int(), w, padding_idx=1, sparse=True),
    "by frequency": lambda w, ids: F.embedding(ids, w, scale_grad_by_freq=True),
    "bag": lambda w, ids: F.embedding_bag(ids, w, sparse=True),
    "bag's maximum": lambda w, ids: F.embedding_bag(ids, w, mode="max", padding_idx=1),
    "weighted bag": lambda w, ids: F.embedding_bag(ids, w, mode="sum", per_sample_weights=ids + 0.5),
    "index": lambda w, ids: w[ids],
    "two indices of a view": lambda w, ids: w.T[ids, ids.flip(1)],
    "take": lambda w, ids: w.take(ids),
    "gather": lambda w, ids: w.gather(0, ids),
    "index_select": lambda w, ids: w.index_select(1, ids.flatten()),
}
IDS = torch.randint(3, (16384, 2), generator=torch.Generator().manual_seed(0))


class Table(nn.Module):
    def __init__(self, lookup):
        super().__init__()
        self.lookup, self.rows = lookup, nn.Embedding.from_pretrained(torch.randperm(32).view(4, 8) / 32, freeze=False)
        self.head = nn.Linear(8, 4, bias=False)
        self.head.weight = self.rows.weight  # so small a table is 16-bit only if it is a product's weight too

    def forward(self, ids):
        return self.lookup(self.rows.weight, ids)


def loss_fn(model, ids):
    return (model(ids).float() + 1).square().mean()


def sums_repeats(names, **keywords):
    for name in names:
        obeys_law(lambda name=name: nn.Sequential(Table(LOOKUPS[name])), loss_fn, [IDS], decay=0, **keywords)


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
@pytest.mark.parametrize("name", LOOKUPS)
def test_repeats_are_summed_in_fp32(name, amp):
    sums_repeats([name], amp=amp)


@pytest.mark.parametrize("keywords", [{"zero": 3, "remat": True}, {"tp": 2}], ids=str)
def test_repeats_are_summed_in_sharded_weights_too(keywords):
    on(2, sums_repeats, [name for name in LOOKUPS if name != "by frequency"], amp="bf16", **keywords)


@pytest.mark.gpu
def test_repeats_are_summed_when_a_gpu_recomputes():
    sums_repeats(LOOKUPS, amp="bf16", remat=True)


def test_a_frozen_bag_takes_fp32_sample_weights():
    model = nn.Sequential(Table(LOOKUPS["weighted bag"]).requires_grad_(False), nn.Linear(8, 1))
    step = fmpt.build_step(loss_fn, amp="bf16")
    torch.testing.assert_close(step(step.init(model), IDS)[1].loss, loss_fn(model, IDS), rtol=3e-2, atol=0)


@pytest.mark.parametrize("name", LOOKUPS)
def test_forward_gives_the_tables_values(name):
    lookup, table = functools.partial(LOOKUPS[name], ids=IDS[:5]), Table(None).rows.weight
    with autocast_rules(table.device), torch.autocast("cpu"):
        assert torch.equal(lookup(table.detach().bfloat16().requires_grad_()).bfloat16(), lookup(table).bfloat16())


def test_odd_ids_behave_as_in_torch_and_nothing_changes_outside_a_step():
    table = torch.ones(4, 8, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cpu"):
        with autocast_rules(table.device):
            assert F.embedding(IDS[:0], table).shape == (0, 2, 8) and F.embedding(IDS[0, 0], table).shape == (8,)
            with pytest.raises(IndexError):
                F.embedding(torch.tensor([4]), table)
            with pytest.raises(RuntimeError, match="indices"):
                F.embedding(torch.tensor([1.5]), table)
        assert F.embedding(IDS, table).grad_fn.name() == "EmbeddingBackward0"


@pytest.mark.parametrize("fuse", [False, True])
def test_a_large_table_whose_gradient_is_in_recycled_memory(fuse, monkeypatch):
    def make():
        return models.llama(vocab_size=2048, tie_word_embeddings=True)

    monkeypatch.setattr(rules, "KEPT", 0)
    batches = [batch | {"input_ids": batch["input_ids"] % 5} for batch in models.text(2)]  # 0 is the padding's row
    obeys_law(make, models.own_loss, batches, amp="bf16", accum=3, fuse=fuse, weight=fmpt.count_tokens)
