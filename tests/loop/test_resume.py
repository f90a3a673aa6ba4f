"""A run that stops and goes on, from a folder or from its state, is the run that never stopped."""

import multiprocessing
import os
import random
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import fmpt
from fmpt.runtime import rng
from tests import models
from tests.oracle import same_bits
from tests.ranks import on, own_ranks, rank, world


class Noisy(Dataset):
    def __init__(self, noise=1):
        self.noise, self.reads = noise, 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.reads += 1
        noise = torch.randn(6) + random.random() + np.random.rand()
        return {"x": index / 12 + self.noise * noise, "y": torch.full((3,), index / 12)}


class OwnStream(Noisy):
    def __init__(self):
        self.stream = np.random.default_rng(5)

    def __getitem__(self, index):
        return {"x": torch.tensor(self.stream.normal(size=6)).float(), "y": torch.zeros(3)}


def own_generator():
    return torch.Generator().manual_seed(3)


def forked(**options):
    return {"num_workers": 1, "multiprocessing_context": multiprocessing.get_context("fork"), **options}


LOADERS = {
    "augmentation": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "own generator": lambda: DataLoader(Noisy(), 4, shuffle=True, generator=own_generator()),
    "the data set's generator": lambda: DataLoader(OwnStream(), 4),
    "persistent workers": lambda: DataLoader(Noisy(), 4, shuffle=True, **forked(persistent_workers=True)),
    "nested generator": lambda: DataLoader(
        Noisy(), batch_sampler=BatchSampler(RandomSampler(range(12), generator=own_generator()), 4, False)
    ),
    "nested set_epoch": lambda: DataLoader(
        Noisy(), batch_sampler=BatchSampler(DistributedSampler(range(12), 1, 0), 4, False)
    ),
    "grouped": lambda: fmpt.group(DataLoader(Noisy(), 2, shuffle=True, generator=own_generator()), 2),
    "stateful": lambda: StatefulDataLoader(Noisy(), 4, shuffle=True),
    "stateful, with workers": lambda: StatefulDataLoader(Noisy(0), 4, shuffle=True, **forked(persistent_workers=True)),
    "list": models.points,
}


def start(seed=0, trainable=None, **settings):
    torch.manual_seed(seed)
    step = fmpt.build_step(models.mse, **settings)
    return step, step.init(models.mlp(nn.Dropout(0.1)), seed=0, trainable=trainable)


def fitted(loader, **options):
    step, state = start()
    return fmpt.fit(step, state, loader(), progress=False, **options)


@pytest.mark.parametrize("name", LOADERS)
def test_every_loader_goes_on_with_the_same_batches(name, tmp_path):
    want, straight = fitted(LOADERS[name], steps=10)
    assert len(set(straight["loss"])) == 10
    for stop in ({"steps": 2}, {"epochs": 1}, {"steps": 5}, {"steps": 6}, {"steps": 10}):
        state, history = fitted(LOADERS[name], checkpoint=tmp_path, **stop)
    assert same_bits(state, want) and history["loss"] == straight["loss"]

    (step, state), loader = start(), LOADERS[name]()
    for steps in (2, 2, 2, 1, 3):
        state, _ = fmpt.fit(step, state.replace(lr_factor=1), loader, steps=steps, progress=False)
    assert same_bits(state, want)


def test_a_nested_sampler_shuffles_each_pass_anew():
    loader = LOADERS["nested set_epoch"]()
    fitted(lambda: loader, epochs=3)
    assert loader.batch_sampler.sampler.epoch == 2


def test_repeated_fits_read_each_batch_about_once_and_other_data_starts_at_its_beginning():
    (step, state), data = start(), Noisy()
    loader = DataLoader(data, 1)
    for _ in range(10):
        state, _ = fmpt.fit(step, state, loader, steps=1, progress=False)
    assert data.reads == 11
    other = [models.points(1, rows)[0] for rows in (3, 4, 5)]
    assert fmpt.fit(step, state, other, steps=2, progress=False)[1]["weight"] == [3, 4]
    stream = iter(other)
    for rows in (3, 4, 5):
        state, history = fmpt.fit(step, state, stream, steps=1, progress=False)
        assert history["weight"] == [rows]
    assert fmpt.fit(step, state, other, progress=False)[1]["weight"] == [3, 4, 5]


def test_a_loader_with_a_state_reads_no_earlier_batch(tmp_path):
    def run():
        def loader():
            return StatefulDataLoader(data, 1, sampler=DistributedSampler(data, world(), rank()))

        data = Noisy()
        want, _ = fitted(loader, steps=5)
        fitted(loader, steps=4, checkpoint=tmp_path)
        data.reads = 0
        assert same_bits(fitted(loader, steps=5, checkpoint=tmp_path)[0], want) and data.reads == 1

    on(2, run)


def test_a_loader_whose_state_cannot_be_stored_is_read_again(tmp_path):
    class Opaque(list):
        def state_dict(self):
            return {"file": object()}

        load_state_dict = None

    with pytest.warns(match="state_dict is not saved, since it holds a object"):
        fitted(lambda: Opaque(models.points()), steps=1, checkpoint=tmp_path)
    assert same_bits(fitted(models.points, checkpoint=tmp_path)[0], fitted(models.points)[0])


def test_data_that_cannot_serve_the_epochs_is_an_error():
    calls = []
    for loader, epochs in [(list, 1), (lambda: iter(models.points()), 2)]:
        with pytest.raises(fmpt.BatchError, match="Pass a list or a loader"):
            fitted(loader, epochs=epochs, log=calls.append)
    assert not calls
    with pytest.warns(match="so fit stops"):
        assert len(fitted(lambda: iter(models.points()), steps=9)[1]) == 3


def test_the_processs_random_streams_are_left_alone():
    step, state = start()
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1]
    fmpt.fit(step, state, LOADERS["augmentation"](), validation=LOADERS["augmentation"](), progress=False)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    assert (before[2] == np.random.get_state()[1]).all()


def test_a_folder_of_the_first_release_resumes(tmp_path):
    step, state = start()
    loader, key, rows = DataLoader(Noisy(0), 4, shuffle=True), int(state.rng), []
    torch.manual_seed(rng.derive(key, 0))
    for call, batch in zip((1, 2), loader, strict=False):
        state, metrics = step(state, batch)
        rows.append({"call": call, **metrics.as_dict()})
    fmpt.save(state, tmp_path, keep=2, meta={"key": key, "epoch": 0, "batch": 2, "rows": rows})
    want, straight = fitted(lambda: loader, steps=5)
    for steps in (3, 5):
        state, history = fitted(lambda: loader, steps=steps, checkpoint=tmp_path)
    assert same_bits(state, want) and history["loss"] == straight["loss"]


def test_a_save_does_not_grow_with_the_run_and_survives_its_history(tmp_path):
    sizes = []
    for steps in (3, 90):
        fitted(models.points, steps=steps, checkpoint=tmp_path, checkpoint_every=30)
        sizes.append((fmpt.latest(tmp_path) / "fmpt-checkpoint.json").stat().st_size)
    assert sizes[1] < sizes[0] + 100
    assert sum(len(file.read_text().splitlines()) for file in tmp_path.glob("*.jsonl")) < 100
    for file in tmp_path.glob("*.jsonl"):
        file.write_bytes(file.read_bytes()[:-9])
    with pytest.warns(match="without its history.*cut short"):
        state, history = fitted(models.points, steps=91, checkpoint=tmp_path)
    for file in tmp_path.glob("*.jsonl"):
        file.unlink()
    with pytest.warns(match="without its history"):
        only_scores = fitted(models.points, steps=91, checkpoint=tmp_path, validation=models.points())[1]
    assert "0 skipped" in repr(only_scores) and only_scores.keys() == ["call", "validation/loss"]
    assert history["call"] == [91] and same_bits(state, fitted(models.points, steps=91)[0])


@pytest.mark.any_device
def test_an_adapter_run_saves_what_it_trains_and_refuses_another_base(tmp_path):
    def fit(weights="base", folder="run", frozen=None, **settings):
        step = fmpt.build_step(models.mse, **settings)
        state = step.init(models.mlp(width=256), trainable="4", weights=tmp_path / f"{weights}.safetensors")
        return fmpt.fit(step, state, models.points(), shard=True, checkpoint=tmp_path / folder, frozen=frozen)

    def size(folder):
        return sum(file.stat().st_size for file in fmpt.latest(tmp_path / folder).iterdir())

    def run():
        fit(zero=3), fit(folder="whole", frozen=True)
        assert size("run") < 30_000 < 256 * 256 * 4 < size("whole")
        fit(), fit(amp="bf16", zero=3), fit(tp=fmpt.tensor_parallel(2, plan={"2": "column"}))
        for folder, settings in [("run", {"zero": 3}), ("run", {"amp": "bf16"}), ("whole", {})]:
            with pytest.raises(fmpt.CheckpointError, match=r"another base: the weights 2\.weight differ"):
                fit("nudged", folder, **settings)

    weights = models.mlp(width=256).state_dict()
    save_file(weights, tmp_path / "base.safetensors")
    weights["2.weight"][200, 7] += 0.01
    save_file(weights, tmp_path / "nudged.safetensors")
    on(2, run)


def test_a_folder_that_cannot_take_a_checkpoint_is_an_error_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "gone" / "away")

    def run():
        _, state = start()
        for name in ("file", "file/run", "link"):
            with pytest.raises(fmpt.CheckpointError, match="Could not save to"):
                fmpt.fit(lambda *args: 1 / 0, state, models.points(), checkpoint=tmp_path / name)

    on(2, run)


def test_a_loader_that_fails_costs_no_call(tmp_path):
    def failing():
        yield from models.points()[:2]
        raise OSError("the disk has gone")

    with pytest.raises(OSError, match="disk"):
        fitted(failing, checkpoint=tmp_path)
    assert fmpt.read_meta(tmp_path)["progress"]["calls"] == 2
    assert same_bits(fitted(models.points, checkpoint=tmp_path)[0], fitted(models.points)[0])


def test_sigterm_to_the_loaders_workers_too(tmp_path):
    def loader():
        return DataLoader(Noisy(), 1, shuffle=True, **forked())

    def run():
        def terminate(run):
            if run.calls == 3:
                (worker,) = multiprocessing.active_children()
                os.system(f"kill -TERM {worker.pid}")  # a worker takes its parent's signal for an orderly end
                worker.join()
                os.kill(os.getpid(), signal.SIGTERM)

        multiprocessing.current_process().daemon = False
        with pytest.raises(SystemExit, match="143"):
            fitted(loader, checkpoint=tmp_path, callbacks=[terminate])
        assert fmpt.read_meta(tmp_path)["progress"]["calls"] == 3
        assert same_bits(fitted(loader, checkpoint=tmp_path)[0], fitted(loader)[0])

    with own_ranks(1) as ranks:
        ranks.run(run)
