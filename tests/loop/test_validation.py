"""Validation gives plain PyTorch's scores on the held-out rows, each taken once, however the ranks read them."""

import random

import pytest
import torch
import torch.nn.functional as F
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import fmpt
from tests import models
from tests.ranks import on, rank

ROWS = torch.randn(11, 6, generator=torch.Generator().manual_seed(0)) * torch.arange(11, 0, -1)[:, None]


class Bag:
    """A batch whose rows fmpt cannot see."""

    def __init__(self, rows):
        self.rows = torch.stack(rows)


def scored(model, batch):
    x = batch.rows.to(next(model.parameters()).device) if isinstance(batch, Bag) else batch
    errors = (model(x) - x[:, :3]).square().mean(1)
    return errors.mean(), {"total": errors.sum(), "rows": fmpt.Sum(len(x))}


class Validator:
    def __init__(self, loss_fn=scored, **settings):
        torch.manual_seed(0)
        self.model = models.mlp()
        self.step = fmpt.build_step(loss_fn, **settings)
        self.state = self.step.init(self.model).replace(lr_factor=0.0)
        self.parts = self.step.data_ranks, self.step.data_rank

    def history(self, validation, shard=False, **options):
        batch = ROWS if shard else ROWS[self.step.data_rank :: self.step.data_ranks]
        return fmpt.fit(self.step, self.state, [batch], shard=shard, validation=validation, progress=False, **options)[
            1
        ]

    def check(self, label, validation, rows=ROWS, shard=False):
        loss, aux = scored(self.model, rows)
        row = self.history(validation, shard).rows[-1]
        assert row["validation/aux/rows"] == len(rows), label
        assert row["validation/aux/total"] == pytest.approx(aux["total"].item(), rel=1e-5), label
        assert row["validation/loss"] == pytest.approx(loss.item(), rel=1e-5), label


class Bucketed:
    """A batch sampler that puts its sampler's indices in another order."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        indices = list(self.sampler)
        random.shuffle(indices)
        return iter([indices[:1], indices[1:]])


class Wrapped:
    def __init__(self, inner):
        self.inner = inner
        self.sampler = inner.sampler

    def __iter__(self):
        return iter(self.inner)


class Homemade:
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        self.order.set_epoch(0)
        return (ROWS[index][None] for index in self.order)


def distributed_loaders(parts):
    def sampler(**options):
        return DistributedSampler(ROWS, *parts, **options)

    return {
        "in order": DataLoader(ROWS, 2, sampler=sampler(shuffle=False)),
        "shuffled": DataLoader(ROWS, 3, sampler=sampler(seed=3)),
        "in a batch sampler": DataLoader(ROWS, batch_sampler=BatchSampler(sampler(), 2, False)),
        "reordered": DataLoader(ROWS, batch_sampler=Bucketed(sampler())),
        "without collation": DataLoader(ROWS, None, sampler=BatchSampler(sampler(), 2, False)),
        "one at a time": DataLoader(ROWS[:, None], None, sampler=sampler()),
        "grouped": fmpt.group(DataLoader(ROWS, 1, sampler=sampler()), 3),
        "wrapped": Wrapped(DataLoader(ROWS, 2, sampler=sampler())),
        "homemade": Homemade(sampler()),
        "torchdata": StatefulDataLoader(ROWS, 2, sampler=StatefulDistributedSampler(ROWS, *parts)),
        "accelerate": DataLoader(
            ROWS, batch_sampler=BatchSamplerShard(BatchSampler(SequentialSampler(ROWS), 3, False), *parts)
        ),
    }


def test_a_samplers_padding_is_left_out():
    def run():
        validator = Validator()
        loaders = distributed_loaders(validator.parts)
        for label, loader in loaders.items():
            validator.check(label, loader)
            outputs = fmpt.predict(validator.state, lambda model, x: x, loader)
            assert torch.equal(outputs, ROWS), label
        validator.check("again, and with shard", loaders["shuffled"], shard=True)
        assert sum(map(len, loaders["shuffled"])) == 4, "the loader is as it was"
        one = ROWS[:1]
        validator.check("fewer rows than ranks", DataLoader(one, 2, sampler=DistributedSampler(one)), one)
        validator.check("all of it", DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS, 1, 0)))
        bags = DataLoader(ROWS, 3, sampler=DistributedSampler(ROWS), collate_fn=Bag)
        assert validator.history(bags)["validation/aux/rows"] == [11]

    on(3, run)


def test_drop_last_drops_what_it_was_asked_to_and_no_more():
    def run():
        validator = Validator()
        evenly = DistributedSampler(ROWS, shuffle=False, drop_last=True)
        validator.check("the sampler's", DataLoader(ROWS, 2, sampler=evenly), ROWS[:10])
        padded = DistributedSampler(ROWS, shuffle=False)
        validator.check("a last batch with padding", DataLoader(ROWS, 3, sampler=padded, drop_last=True))
        validator.check("short batches", DataLoader(ROWS, 4, sampler=padded, drop_last=True), ROWS[:8])

    on(2, run)


def test_a_loader_that_all_ranks_read_counts_once():
    def run():
        validator = Validator()
        generator = torch.Generator().manual_seed(rank())
        before = generator.get_state()
        torch.manual_seed(rank())
        for label, loader in {
            "in order": DataLoader(ROWS, 2),
            "shuffled": DataLoader(ROWS, 3, shuffle=True),
            "by each rank's generator": DataLoader(ROWS, 3, shuffle=True, generator=generator),
            "torchdata": StatefulDataLoader(ROWS, 3, shuffle=True),
            "grouped": fmpt.group(ROWS.split(2), 4),
        }.items():
            validator.check(label, loader)
            validator.check(label, loader, shard=True)
        assert torch.equal(generator.get_state(), before)
        validator.check("shuffled beforehand", ROWS[torch.randperm(11)].split(3 + rank()))
        assert validator.history(DataLoader(ROWS, 3, collate_fn=Bag))["validation/aux/rows"] == [11]

    on(2, run)


def test_own_rows_that_look_alike_all_count():
    def run():
        validator = Validator()
        own = ROWS[4:].tensor_split(2)[rank()]
        validator.check("at first", [ROWS[:2], ROWS[2:4], own], torch.cat([ROWS[:4], ROWS]))
        validator.check("one ends early", [ROWS[:4], ROWS[4:]][: 1 + rank()], torch.cat([ROWS[:4], ROWS]))
        assert validator.history([Bag(list(own))])["validation/aux/rows"] == [7]
        with pytest.raises(fmpt.BatchError, match="a different batch on each rank"):
            validator.history([ROWS[:4], ROWS[4:]][: 1 + rank()], shard=True)

    on(2, run)


def test_shared_batches_are_not_mixed_by_a_loss_that_gathers():
    def contrastive(model, x):
        features = fmpt.gather(model(x))
        return F.cross_entropy(features @ features.T, torch.arange(len(features)))

    def run():
        validator = Validator(contrastive)
        batches = ROWS[:9].split(3)
        want = sum(contrastive(validator.model, batch).item() for batch in batches) / 3
        assert validator.history(batches)["validation/loss"] == [pytest.approx(want, rel=1e-5)]

    on(2, run)


@pytest.mark.any_device
@pytest.mark.parametrize("setting", ["tp", "pp"])
@pytest.mark.sweep(every=2)
def test_with_ranks_that_share_a_model(setting):
    def run():
        validator = Validator(
            zero=2, **{setting: 2 if setting == "pp" else fmpt.tensor_parallel(2, plan={"2": "column"})}
        )
        validator.check("a sampler", distributed_loaders(validator.parts)["shuffled"])
        validator.check("shared", DataLoader(ROWS, 3, shuffle=True, generator=torch.Generator().manual_seed(rank())))
        with pytest.raises(fmpt.BatchError, match=r"validation has a sampler .* step\.data_ranks"):
            validator.history(DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS)), callbacks=[pytest.fail])

    on(4, run)


def test_a_dict_of_sets():
    def run():
        validator = Validator()
        sets = {"first": [ROWS[:3]], "rest": DataLoader(ROWS[3:], 3), "own": lambda state: {"f1": 0.5}}
        if rank():
            sets = dict(reversed(sets.items()))
        stopping = fmpt.callbacks.early_stopping("rest/loss", patience=1)
        history = validator.history(sets, epochs=5, validate_every=1, callbacks=[stopping])
        for name, rows in {"first": ROWS[:3], "rest": ROWS[3:]}.items():
            want = pytest.approx(scored(validator.model, rows)[0].item(), rel=1e-5)
            assert history[f"validation/{name}/loss"] == [want] * 2
        assert history["validation/own/f1"] == [0.5] * 2

    on(2, run)


@pytest.mark.parametrize(
    ("validation", "message"),
    [
        ({"x": ROWS, "y": ROWS}, r"not one batch\. Write \[batch\]"),
        ({"text": ["a", "b"], "label": [0, 1]}, "not one batch"),
        ({"input_ids": [[1, 2], [3]]}, "not one batch"),
        ({"images": list(ROWS), "targets": [{"boxes": ROWS}] * 11}, "not one batch"),
        ({"good": [ROWS], "bad": {"x": ROWS}}, r"validation\['bad'\] does not seem"),
        ({"once": iter([ROWS])}, r"validation\['once'\] is an iterator"),
        ({0: [ROWS]}, "a set named 0"),
        ({}, "at least one"),
    ],
)
def test_a_dict_that_is_not_of_sets_is_refused_before_training(validation, message):
    with pytest.raises(fmpt.Error, match=message):
        Validator().history(validation, callbacks=[pytest.fail])
