"""A folder belongs to one run: the same script resumes, a descendant goes on, and any other run is refused."""

import os
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, SubsetRandomSampler, default_collate

import fmpt
from fmpt.optim import adamw, partition, sgd
from fmpt.schedules import cosine, warmup
from tests import models
from tests.oracle import same_bits
from tests.ranks import on

(WHOLE,) = models.points(1, 200)
ROWS = [{key: values[at] for key, values in WHOLE.items()} for at in range(200)]


def fitted(folder, model=models.mlp, data=models.points, init=None, change=None, step=None, loss=models.mse, **options):
    step = fmpt.build_step(loss, **{"optimizer": sgd(0.1)} | (step or {}))
    state = step.init(model(), **init or {}).replace(**change or {})
    return fmpt.fit(step, state, data(), checkpoint=folder, progress=False, **{"steps": 2} | options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def seeded(change=None):
    def build():
        torch.manual_seed(0)
        model = models.mlp()
        with torch.no_grad():
            change and change(model)
        return model

    return build


def with_a_trained_norm():
    model = models.mlp(nn.LayerNorm(16))
    nn.init.normal_(model[1].weight)
    return model


def without(left_out):
    return [at for at in range(200) if at != left_out]


def stream(seed, after=0):
    return [*models.points(after), *models.points(4, seed=seed)]


class Stream(IterableDataset):
    def __init__(self, rows, noise=lambda: 0):
        self.rows = rows
        self.noise = noise

    def __iter__(self):
        for row in self.rows:
            yield {**row, "x": row["x"] + self.noise()}


class Augmented(Dataset):
    def __init__(self, noise, rows=ROWS):
        self.noise = noise
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {**self.rows[index], "x": self.rows[index]["x"] + self.noise()}


def unseedable():
    return random.SystemRandom().random()


def by_layer(rate):
    return {"optimizer": adamw(lambda name, shape: rate if name.startswith("4") else 0.1)}


def scaled(factor):
    return lambda model, batch: factor * models.mse(model, batch)


def collated(factor):
    return DataLoader(
        ROWS, 4, collate_fn=lambda rows: {key: factor * each for key, each in default_collate(rows).items()}
    )


# The first run, the second, and what the refusal says.
OTHER_RUNS = {
    "width": ({}, {"model": lambda: models.mlp(width=8)}, "shapes of the weights"),
    "activation": ({"model": lambda: models.mlp(nn.ReLU())}, {"model": lambda: models.mlp(nn.GELU())}, "GELU, ReLU"),
    "dropout": (*({"model": lambda p=p: models.mlp(nn.Dropout(p))} for p in (0.1, 0.2)), "Dropout.p was 0.1"),
    "trained norms": ({"model": with_a_trained_norm}, {"model": with_a_trained_norm}, "base: the weights 1.weight"),
    "frozen body": (
        {"model": seeded(), "init": {"trainable": "4"}},
        {"model": seeded(lambda model: model[2].weight[3, 3].add_(0.01)), "init": {"trainable": "4"}},
        "base: the weights 2.weight",
    ),
    "trainable": ({}, {"init": {"trainable": "4"}}, "other trainable weights"),
    "kind": (
        {"step": {"optimizer": fmpt.optim.adam()}},
        {"step": {"optimizer": adamw()}},
        "was adam, and is now adamw",
    ),
    "rate": ({}, {"step": {"optimizer": sgd(0.2)}, "steps": 9}, "lr was 0.1, and is now 0.2"),
    "decay": ({}, {"step": {"optimizer": sgd(0.1, weight_decay=0.1)}}, "weight_decay was 0"),
    "lambda": (*({"step": {"optimizer": sgd(lambda at, r=r: r)}} for r in (0.1, 0.2)), "another schedule"),
    "warmup": (*({"step": {"optimizer": sgd(warmup(0.1, n))}} for n in (5, 50)), "another schedule"),
    "peak of a longer run": (
        {"step": {"optimizer": sgd(warmup(cosine(0.1, 9), 4))}},
        {"step": {"optimizer": sgd(warmup(cosine(0.2, 20), 4))}, "steps": 20},
        "another schedule",
    ),
    "one layer's rate": ({"step": by_layer(0.2)}, {"step": by_layer(0.3)}, "lr from 4.bias on was 0.2"),
    "partition": (*({"step": {"optimizer": partition({"4": sgd(r)}, sgd(0.1))}} for r in (1, 2)), "of optimizer 2"),
    "clip": ({"step": {"clip": 1.0}}, {"step": {"clip": 2.0}}, "max_norm was 1"),
    "lr_factor": ({}, {"change": {"lr_factor": 0.5}}, "lr_factor was 1"),
    "seed": (*({"init": {"seed": n}} for n in (0, 1)), "another seed: it was 0, and is now 1"),
    "torch's seed": (*({"model": lambda n=n: torch.manual_seed(n) and models.mlp()} for n in (1, 2)), "another seed"),
    "loss": (*({"loss": scaled(f), "steps": None} for f in (0.5, 2.0)), "another loss: factor was 0.5"),
    "batch size": (*({"data": lambda n=n: DataLoader(ROWS, n)} for n in (4, 8)), "another batch size: it was 4"),
    "collator": (*({"data": lambda f=f: collated(f)} for f in (0.5, 2.0)), "another collator: factor was 0.5"),
    "list": ({}, {"data": lambda: models.points(seed=3)}, "other data"),
    "one row of a list": (
        *({"data": lambda n=n: list(DataLoader(Subset(ROWS, without(n)), 50))} for n in (100, 101)),
        "other data",
    ),
    "more data": ({"steps": None}, {"data": lambda: models.points(4), "steps": None}, "40 rows where the run had 30"),
    "labels": (
        {"data": lambda: DataLoader(ROWS, 4, shuffle=True)},
        {"data": lambda: DataLoader([{**row, "y": row["y"].flip(0)} for row in ROWS], 4, shuffle=True)},
        r"values of row\['y'\] differ",
    ),
    "subset": (*({"data": lambda n=n: DataLoader(Subset(ROWS, without(n)), 4)} for n in (100, 101)), "indices differ"),
    "sampler": (
        *({"data": lambda n=n: DataLoader(ROWS, 4, sampler=SubsetRandomSampler(without(n)))} for n in (100, 101)),
        "indices differ",
    ),
    "beside noise": (
        *({"data": lambda n=n: DataLoader(Augmented(unseedable, ROWS[n : n + 9]), 4)} for n in (0, 9)),
        r"row\['y'\]",
    ),
    "generator": (*({"data": lambda n=n: iter(stream(n, after=2)), "steps": None} for n in (5, 6)), "other data"),
    "stream": (
        *({"data": lambda n=n: DataLoader(Stream(ROWS[n : n + 9]), 4), "steps": 5} for n in (0, 9)),
        "other data",
    ),
}


@pytest.mark.parametrize("name", OTHER_RUNS)
def test_another_run_is_refused_and_harms_nothing(name, tmp_path):
    first, second, message = OTHER_RUNS[name]
    fitted(tmp_path, **first)
    before = contents(tmp_path)
    with pytest.raises(fmpt.CheckpointError, match=f"{message}.*new folder.*fmpt.load"):
        fitted(tmp_path, **second)
    assert contents(tmp_path) == before


def test_a_base_from_another_file_is_refused_and_one_from_a_copy_is_not(tmp_path):
    first = models.mlp().state_dict()
    for name, weights in {"first": first, "copy": first, "other": first | {"2.bias": first["2.bias"] + 1e-3}}.items():
        save_file(weights, tmp_path / f"{name}.safetensors")
    fitted(tmp_path / "run", init={"weights": tmp_path / "first.safetensors"})
    assert fitted(tmp_path / "run", init={"weights": tmp_path / "copy.safetensors"}, steps=3)[0].calls == 3
    for init in ({"weights": tmp_path / "other.safetensors"}, {}):
        with pytest.raises(fmpt.CheckpointError, match="another base"):
            fitted(tmp_path / "run", init=init)


def own_noise():
    data = Augmented(lambda: data.generator.normal())
    data.generator = np.random.default_rng()
    return DataLoader(data, 4, shuffle=True, generator=torch.Generator().manual_seed(random.getrandbits(32)))


SAME_RUNS = {
    "shuffled": {"data": lambda: DataLoader(Augmented(lambda: torch.randn(6)), 4, shuffle=True)},
    "unseeded generators": {"data": own_noise},
    "random frozen body": {"init": {"trainable": "4"}},
    "stream": {"data": lambda: DataLoader(Stream(ROWS[:12], lambda: torch.randn(6)), 4)},
    "generator": {"data": lambda: (models.points(1, seed=random.getrandbits(9))[0] for _ in range(9))},
}


@pytest.mark.parametrize("name", SAME_RUNS)
def test_an_unseeded_script_resumes(name, tmp_path):
    def started(seed, folder, steps):
        torch.manual_seed(seed)
        random.seed(seed)
        return fitted(tmp_path / folder, steps=steps, **SAME_RUNS[name])[0]

    started(1, "resumed", 2)
    shutil.copytree(tmp_path / "resumed", tmp_path / "straight")
    started(2, "resumed", 4)
    assert same_bits(started(3, "resumed", 7), started(1, "straight", 7))


@pytest.mark.parametrize("kind", [Augmented, Stream])
def test_noise_that_no_seed_reaches_is_not_taken_for_other_data(kind, tmp_path):
    def data():
        return DataLoader(kind(rows=ROWS, noise=unseedable), 4)

    fitted(tmp_path, data=data)
    assert fitted(tmp_path, data=data, steps=4)[1]["call"] == [1, 2, 3, 4]


@pytest.mark.parametrize("data", [models.points, lambda steps: DataLoader(ROWS[: 2 * steps], 2)])
def test_a_run_may_be_made_longer_with_its_schedule_and_its_data(data, tmp_path):
    for steps in (10, 30):
        optimizer = sgd(warmup(cosine(0.1, steps), steps // 5))
        _, history = fitted(tmp_path, data=lambda n=steps: data(n), step={"optimizer": optimizer}, steps=steps)
    assert history["call"] == list(range(1, 31)) and history["lr"][10] == pytest.approx(cosine(0.1, 30)(4))


def test_a_schedule_may_follow_the_length_of_a_loader_with_another_batch_size(tmp_path):
    for size, steps in [(10, 4), (20, 6)]:
        loader = DataLoader(ROWS, size)
        optimizer = sgd(cosine(0.1, len(loader)))
        state, _ = fitted(tmp_path, data=lambda loader=loader: loader, step={"optimizer": optimizer}, steps=steps)
    assert state.calls == 6


class Graph:
    def __init__(self, seed):
        self.store = {"nodes": models.points(1, seed=seed)[0]["x"], "made": random.random()}


ODD_BATCHES = {
    "object": Graph,
    "text": lambda seed: [f"row {seed}", "other"],
    "number": lambda seed: seed,
    "sparse": lambda seed: (torch.eye(3) * seed).to_sparse(),
    "array": lambda seed: (np.full((2, 3), seed), None),
    "ragged": lambda seed: {"x": [[seed], [1, 2]], "y": torch.ones(5)},
    "pieces": lambda seed: fmpt.Microbatches([torch.ones(0, 2), torch.full((2, 2), seed)]),
}


@pytest.mark.parametrize("name", ODD_BATCHES)
def test_batches_of_any_form_are_known_again(name, tmp_path):
    step = fmpt.build_step(models.mse)

    def fit(seed, kind, steps):
        batches = kind([ODD_BATCHES[name](seed)] * 3)
        options = {"steps": steps, "checkpoint": tmp_path / kind.__name__, "progress": False}
        return fmpt.fit(lambda state, _: step(state, WHOLE), step.init(models.mlp()), batches, **options)[1]

    for kind in (list, iter):
        fit(1, kind, 1)
        assert fit(1, kind, 2)["call"] == [1, 2]
        with pytest.raises(fmpt.CheckpointError, match="other data"):
            fit(2, kind, 3)


@pytest.mark.any_device
def test_other_ranks_and_layouts_resume_and_all_ranks_refuse(tmp_path):
    def run(steps, **settings):
        options = {"data": lambda: DataLoader(ROWS, 6, shuffle=True), "shard": True, "steps": steps}
        with pytest.raises(fmpt.CheckpointError, match="other data"):
            fitted(tmp_path, step=settings, **options | {"data": lambda: DataLoader(ROWS[::-1], 6)})
        return fitted(tmp_path, step=settings, **options)[1]["call"]

    fitted(tmp_path, data=lambda: DataLoader(ROWS, 6, shuffle=True))
    assert on(2, lambda: run(3, zero=3, amp="bf16", accum=2)) == [[1, 2, 3]] * 2
    assert on(2, lambda: run(4, tp=fmpt.tensor_parallel(2, plan={"2": "column"}))) == [[1, 2, 3, 4]] * 2


def by_hand(step, state, batches):
    for batch in batches:
        state, _ = step(state, batch)
    return state


@pytest.mark.parametrize("way", ["returned", "loaded", "stepped", "replaced", "frozen", "faster", "older"])
def test_a_descendant_goes_on_from_its_own_state(way, tmp_path):
    step = fmpt.build_step(models.mse)
    batches = models.points(8)

    def fit(state, steps):
        return fmpt.fit(step, state, batches, steps=steps, checkpoint=tmp_path, progress=False)

    state, _ = fit(step.init(models.mlp()), 3)
    if way == "loaded":
        state = fmpt.load(tmp_path, like=step.init(models.mlp()))
    if way == "stepped":
        state = by_hand(step, state, models.points(seed=5))
    if way == "replaced":
        state = state.replace(master={"0.bias": torch.ones(16)})
    if way == "frozen":
        state = step.init(state, trainable="4")
    if way == "faster":
        step = fmpt.build_step(models.mse, optimizer=adamw(0.1))
    if way == "older":
        fit(state, 5)
    got, history = fit(state, 6)
    assert same_bits(got, by_hand(step, state, batches[3:6])) and history["call"] == [1, 2, 3, 4, 5, 6]
    assert same_bits(fmpt.load(tmp_path, like=state), got)


def test_after_its_end_a_run_keeps_a_changed_state_and_counts_anew_for_other_settings(tmp_path):
    step = fmpt.build_step(models.mse)

    def fit(state, batches):
        return fmpt.fit(step, state, batches, checkpoint=tmp_path, progress=False)[0]

    state = fit(step.init(models.mlp()), models.points())
    before = contents(tmp_path)
    assert same_bits(fit(state, models.points()), state) and contents(tmp_path) == before
    state = state.replace(master={"0.bias": torch.ones(16)})
    assert same_bits(fit(state, models.points()), state) and same_bits(fmpt.load(tmp_path, state), state)
    other = models.points(seed=7)
    for trainable in (None, "4"):
        changed = step.init(state, trainable=trainable)
        state = fit(changed, other)
        assert same_bits(state, by_hand(step, changed, other))


def test_a_finished_run_is_known_again_unseeded_and_an_unfinished_one_with_a_mended_loss(tmp_path):
    fitted(tmp_path, loss=scaled(0.5), init={"seed": 1 << 40})
    state, history = fitted(tmp_path, loss=scaled(2.0), init={"seed": 1 << 41}, steps=3)
    assert history["call"] == [1, 2, 3]
    assert same_bits(fitted(tmp_path, loss=scaled(2.0), init={"seed": 1 << 42}, steps=3)[0], state)


def test_a_phase_with_another_loss_is_trained_and_a_new_start_is_told_how_to_reach_it(tmp_path):
    first, _ = fitted(tmp_path, loss=scaled(0.5), steps=None)
    step = fmpt.build_step(scaled(2.0), optimizer=sgd(0.1))
    second, _ = fmpt.fit(step, first, models.points(), steps=2, epochs=1, checkpoint=tmp_path, progress=False)
    assert same_bits(second, by_hand(step, first, models.points()[:2]))
    with pytest.raises(fmpt.CheckpointError, match=r"phase 2 of a run, with another loss.*skip the earlier calls"):
        fitted(tmp_path, loss=scaled(0.5), steps=2)
    loaded = fmpt.load(tmp_path, like=step.init(models.mlp()))
    last, _ = fmpt.fit(step, loaded, models.points(), checkpoint=tmp_path, progress=False)
    assert same_bits(last, by_hand(step, first, models.points()))


def test_a_sweep_from_one_state_of_the_folder_is_refused(tmp_path):
    def fit(rate):
        step = fmpt.build_step(models.mse, optimizer=sgd(rate))
        return fmpt.fit(step, shared, models.points(), steps=4, checkpoint=tmp_path, progress=False)[0]

    shared, _ = fitted(tmp_path)
    first = fit(0.2)
    with pytest.raises(fmpt.CheckpointError, match=r"lr was 0\.2, and is now 0\.3"):
        fit(0.3)
    assert same_bits(fmpt.load(tmp_path, shared), first) and same_bits(fit(0.2), first)


def test_a_descendant_loses_no_batch_of_a_generator_that_it_was_reading(tmp_path):
    step = fmpt.build_step(models.mse)
    first = state = step.init(models.mlp())
    batches = iter(models.points(6))
    for steps in (2, 4, 6):
        state, _ = fmpt.fit(step, state, batches, steps=steps, checkpoint=tmp_path, progress=False)
    assert same_bits(state, by_hand(step, first, models.points(6)))


def test_a_state_that_is_recovered_from_a_failed_step_goes_on_from_its_row(tmp_path):
    def loss_fn(model, batch):
        if len(seen) == 24 and len(batch) > 4:
            raise FloatingPointError
        seen.extend(batch[:, 0].tolist())
        return model(batch).mean()

    def fit(state, size):
        loader = DataLoader(torch.arange(40.0)[:, None], size, shuffle=True)
        return fmpt.fit(step, state, loader, checkpoint=tmp_path, checkpoint_every=2, progress=False)

    seen = []
    step = fmpt.build_step(loss_fn)
    state = step.init(nn.Linear(1, 1))
    with pytest.raises(FloatingPointError):
        fit(state, 8)
    history = fit(fmpt.recover(state), 4)[1]
    assert sorted(seen) == list(range(40)) and history["weight"] == [8, 8, 8, 4, 4, 4, 4]


def test_a_second_phase_knows_its_first(tmp_path):
    step = fmpt.build_step(models.mse)

    def script(first_folder, steps):
        state = step.init(fitted(tmp_path / first_folder)[0], trainable="4")
        return fmpt.fit(step, state, models.points(), steps=steps, checkpoint=tmp_path / "second", progress=False)[0]

    script("first", 1)
    assert script("first", 3).calls == 5
    with pytest.raises(fmpt.CheckpointError, match="another earlier run"):
        script("another", 4)


def test_a_run_knows_the_checkpoint_that_it_started_from(tmp_path):
    step = fmpt.build_step(models.mse)

    def script(base, steps):
        state = fmpt.load(tmp_path / base, like=step.init(models.mlp()))
        return fmpt.fit(step, state, models.points(), steps=steps, checkpoint=tmp_path / "run", progress=False)[0]

    for base in ("first", "second"):
        fmpt.save(step.init(models.mlp()), tmp_path / base)
    script("first", 1)
    assert script("first", 2).calls == 2
    with pytest.raises(fmpt.CheckpointError, match="another earlier run or checkpoint"):
        script("second", 3)


def test_a_folder_without_its_manifests_is_not_started_over(tmp_path):
    fitted(tmp_path, checkpoint_every=1)
    for manifest in list(tmp_path.rglob("fmpt-checkpoint.json")):
        manifest.unlink()
    before = contents(tmp_path)
    with pytest.raises(fmpt.CheckpointError, match=r"fmpt-checkpoint\.json"):
        fitted(tmp_path)
    assert contents(tmp_path) == before


def test_a_folder_that_another_job_trains_in_is_refused(tmp_path):
    hold = (
        "import fcntl, sys; file = open(sys.argv[1], 'w'); fcntl.lockf(file, fcntl.LOCK_EX); print(flush=True); input()"
    )
    command = [sys.executable, "-S", "-c", hold, tmp_path / "fmpt-run.lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        with pytest.raises(fmpt.CheckpointError, match="Another job"):
            fitted(tmp_path)
        job.communicate(b"\n")
    fitted(tmp_path)
    assert "fmpt-run.lock" not in os.listdir(tmp_path)
