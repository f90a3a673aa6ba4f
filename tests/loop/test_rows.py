"""A pass has each row once, whatever batch size and ranks it goes on with, and each rank has its own augmentation."""

import itertools
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Sampler,
    Subset,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader

import fmpt
from tests.ranks import on, rank, world

ROWS = torch.arange(48.0)[:, None]
FORKED = {"multiprocessing_context": multiprocessing.get_context("fork")}


def seen_by(loader, folder=None, **options):
    """Give the batches that this rank's step gets."""
    step = fmpt.build_step(lambda model, batch: model(batch[:, :1]).mean())
    seen = []

    def noting(state, batch):
        pieces = batch if isinstance(batch, fmpt.Microbatches) else [batch]
        seen.append([row for piece in pieces for row in piece.tolist()])
        return step(state, batch)

    noting.shard = step.shard
    fmpt.fit(noting, step.init(nn.Linear(1, 1), seed=0), loader, checkpoint=folder, progress=False, **options)
    return seen


def rows_in(everyones):
    return sorted(row[0] for batches in everyones for batch in batches for row in batch)


class Stream(IterableDataset):
    def __iter__(self):
        for row in ROWS[torch.randperm(48)]:
            yield torch.cat([row, torch.randn(1)])


def distributed(size, kind=DataLoader, **options):
    return kind(ROWS, size, sampler=DistributedSampler(ROWS, world(), rank(), **options))


SHARED = {
    "sequential": lambda size: DataLoader(ROWS, size),
    "shuffled": lambda size: DataLoader(ROWS, size, shuffle=True),
    "own generator": lambda size: DataLoader(ROWS, size, shuffle=True, generator=torch.Generator().manual_seed(rank())),
    "torchdata": lambda size: StatefulDataLoader(ROWS, size, shuffle=True),
    "grouped": lambda size: fmpt.group(DataLoader(ROWS, 2, shuffle=True), size),
    "list": lambda size: list(ROWS.split(size)),
    "generator": lambda size: iter(ROWS.split(size)),
    "stream": lambda size: DataLoader(Stream(), size),
}
OWN = {
    "DistributedSampler": distributed,
    "unshuffled": lambda size: distributed(size, shuffle=False),
    "torchdata's DistributedSampler": lambda size: distributed(size, StatefulDataLoader, seed=3),
    "shuffled when alone": lambda size: distributed(size) if world() > 1 else DataLoader(ROWS, size, shuffle=True),
    "own lists": lambda size: list(ROWS.split(4))[rank() :: world()],
}


QUICK = {"shuffled", "torchdata", "list", "stream", "shuffled when alone", "own lists"}


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.long) for name in SHARED | OWN]
)
def test_a_pass_has_each_row_once_under_other_batch_sizes_and_ranks(name, tmp_path):
    def start(size, **options):
        return seen_by((SHARED | OWN)[name](size), tmp_path, shard=name in SHARED, **options)

    seen = [start(4, steps=2), start(3, steps=3)]
    seen += on(2, lambda: start(2, steps=4)) + on(2, lambda: start(2, steps=5))
    seen += on(3, lambda: start(5, epochs=1))
    assert rows_in(seen) == list(range(48))
    assert rows_in([start(7, epochs=2)]) == list(range(48))


@pytest.mark.parametrize("name", ["torchdata", "DistributedSampler", "stream"])
def test_a_pass_that_changed_its_batch_size_resumes_with_the_same_batches(name, tmp_path):
    def start(folder, size, steps):
        torch.manual_seed(0)
        return seen_by((SHARED | OWN)[name](size), tmp_path / folder, steps=steps)

    start("straight", 4, 2), start("resumed", 4, 2)
    first = start("resumed", 5, 4)
    assert [[row[0] for row in batch] for batch in first + start("resumed", 5, 7)] == [
        [row[0] for row in batch] for batch in start("straight", 5, 7)
    ]


def test_fit_without_a_folder_goes_on_under_a_larger_batch():
    seen = []
    step = fmpt.build_step(lambda model, batch: seen.extend(batch[:, 0].tolist()) or model(batch).mean())
    state = step.init(nn.Linear(1, 1))
    for size in (2, 4, 6):
        state, _ = fmpt.fit(step, state, DataLoader(ROWS, size, shuffle=True), steps=4, progress=False)
    assert sorted(seen) == list(range(48))


class Unrepeatable(Sampler):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(48).tolist())


class Buffered(IterableDataset):
    """Shuffles as it goes, so its order depends on where the batches end."""

    def __iter__(self):
        waiting = list(ROWS)
        while waiting:
            yield waiting.pop(random.randrange(len(waiting)))


def test_a_pass_that_cannot_go_on_from_its_row_is_refused(tmp_path):
    def own_subset():
        return DataLoader(Subset(ROWS, range(rank(), 48, world())), 4, shuffle=True)

    def in_buckets(size):
        return DataLoader(ROWS, batch_sampler=[list(range(at, 48, 48 // size)) for at in range(48 // size)])

    on(2, lambda: seen_by(own_subset(), tmp_path / "own", steps=2))
    seen_by(in_buckets(4), tmp_path / "buckets", steps=2)
    seen_by(DataLoader(ROWS, 4, sampler=Unrepeatable()), tmp_path / "unrepeatable", steps=2)
    seen_by(DataLoader(Buffered(), 4), tmp_path / "buffered", steps=4)
    for name, loader in [
        ("buffered", DataLoader(Buffered(), 6)),
        ("own", own_subset()),
        ("buckets", in_buckets(6)),
        ("unrepeatable", DataLoader(ROWS, 4, sampler=Unrepeatable())),
    ]:
        with pytest.raises(fmpt.CheckpointError, match="cannot go on from the same row"):
            seen_by(loader, tmp_path / name)
    on(2, lambda: seen_by(own_subset(), tmp_path / "own", steps=6))  # to the end of the pass
    assert rows_in([seen_by(own_subset(), tmp_path / "own", epochs=2)]) == list(range(48))


def noisy(index):
    return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()], dtype=torch.float32)


class Noisy(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return noisy(index)


class NoisyStream(IterableDataset):
    def __init__(self):
        self.served = 0

    def __iter__(self):
        info = get_worker_info()
        for index in range(info.id, 24, info.num_workers)[self.served :]:
            self.served += 1
            yield noisy(index)

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


class Halves(Sampler):
    """Draws the order of each bucket only when it comes to it."""

    def __iter__(self):
        for start in (0, 12):
            yield from (start + torch.randperm(12))[rank() :: 2].tolist()


def seed_numpy(worker):
    np.random.seed(get_worker_info().seed % 2**32)


def noise_in(everyones):
    return [value for batches in everyones for batch in batches for row in batch for value in row[1:]]


@pytest.mark.parametrize("seeded_alike", [pytest.param(False, marks=pytest.mark.long), True])
def test_ranks_share_their_order_and_not_their_noise(seeded_alike):
    def run():
        multiprocessing.current_process().daemon = False
        torch.manual_seed(0 if seeded_alike else rank())
        sampler = DistributedSampler(Noisy())
        loaders = [
            DataLoader(Noisy(), 4, sampler=sampler),
            DataLoader(Noisy(), 4, sampler=sampler, num_workers=1, worker_init_fn=seed_numpy, **FORKED),
            StatefulDataLoader(Noisy(), 4, sampler=sampler, num_workers=1, **FORKED),
            fmpt.group(DataLoader(Noisy(), 2, sampler=Halves()), 2),
            DataLoader(Subset(Noisy(), range(rank(), 24, 2)), 4, shuffle=True),
        ]
        return [seen_by(loader, epochs=2) for loader in loaders]

    for everyones in zip(*on(2, run), strict=True):
        assert rows_in(everyones) == sorted([*range(24)] * 2)
        assert len(set(noise_in(everyones))) == 2 * 24 * 3


def test_ranks_that_cut_one_batch_draw_the_same_noise():
    def run():
        multiprocessing.current_process().daemon = False
        torch.manual_seed(rank())
        return seen_by(DataLoader(Noisy(), 4, shuffle=True, num_workers=1, **FORKED), shard=True)

    halves = on(2, run)
    whole = seen_by(DataLoader(Noisy(), 4, shuffle=True, num_workers=1, **FORKED))
    assert [first + second for first, second in zip(*halves, strict=True)] == whole


@pytest.mark.parametrize(("data", "snapshots"), [(Noisy, 1), (Noisy, 2), (NoisyStream, 1)])
def test_torchdatas_workers_draw_after_a_resume_what_they_would_have(data, snapshots, tmp_path):
    def start(folder=None, **options):
        loader = StatefulDataLoader(data(), 4, num_workers=2, snapshot_every_n_steps=snapshots, **FORKED)
        return seen_by(loader, folder, **options)

    straight = start(steps=5)
    assert list(itertools.chain(start(tmp_path, steps=3), start(tmp_path, steps=5))) == straight
    assert len(set(noise_in([straight]))) == 20 * 3


def test_the_rows_in_a_shuffle_buffer_are_not_lost(tmp_path):
    datasets = pytest.importorskip("datasets")

    def loader():
        stream = datasets.Dataset.from_dict({"x": ROWS.tolist()}).to_iterable_dataset(2).shuffle(seed=0, buffer_size=9)
        return StatefulDataLoader(stream.map(dict), 4, collate_fn=lambda rows: torch.tensor([row["x"] for row in rows]))

    assert seen_by(loader(), tmp_path, steps=3) + seen_by(loader(), tmp_path) == seen_by(loader())
