"""A folder that a released `fit` wrote resumes in every later version, with the same next batches.

Each folder in format1/ is `fitted(name, STOP, checkpoint=folder)` under fmpt 0.1, and each in format2/ is the same with
a record of its run. Never write them again: add new ones for a new format.
"""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import fmpt
from fmpt.checkpoint import tagged
from fmpt.loop.data.loaders import DataPosition

STOP = 4  # one batch into the second pass, so that no generator stands where its seed puts it
END = 8
ROWS = torch.arange(18.0).view(6, 3) / 16


class Drawing(Dataset):
    def __init__(self):
        self.numpy = np.random.default_rng(5)
        self.python = random.Random()
        self.python.setstate((3, (*[at % 10 for at in range(624)], 0), None))  # short numbers keep the folder small

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor([index, self.numpy.integers(16), self.python.getrandbits(32) % 17]) / 16


class Counting(Dataset):
    """Its state has a value of each kind that a checkpoint holds, and each shows in the next example."""

    def __init__(self):
        self.load_state_dict({0: torch.tensor([0]), "rest": (np.zeros(1, "int16"), b"", [set(), None])})

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.tensor = self.tensor + 1
        self.array = self.array + 2
        self.text += b"\xff"
        self.seen = self.seen | {index}
        return torch.tensor([index, self.tensor.item() + self.array.item(), len(self.text) + len(self.seen)]) / 16

    def state_dict(self):
        return {0: self.tensor, "rest": (self.array, self.text, [self.seen, None])}

    def load_state_dict(self, state):
        self.tensor = state[0]
        self.array, self.text, (self.seen, _) = state["rest"]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


LOADERS = {
    "shuffled": lambda: DataLoader(Drawing(), 2, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "stateful": lambda: StatefulDataLoader(Counting(), 2, sampler=DistributedSampler(range(6), 1, 0)),
    "list": lambda: list(ROWS.split(2)),
    "stream": lambda: DataLoader(Stream(), 2),
}
STORED = sorted(path for path in Path(__file__).parent.glob("format*/*") if path.name in LOADERS)


def slow_down(run):
    run.memory["calls"] = [*run.memory.get("calls", []), run.calls]
    run.state = run.state.replace(lr_factor=1 / len(run.memory["calls"]))


def fitted(name, steps, checkpoint, first=None):
    torch.manual_seed(0)
    step = fmpt.build_step(lambda model, batch: model(batch).square().mean())
    state = step.init(torch.nn.Linear(3, 1), seed=0)
    if first is not None:
        state = first(state)
    batches = []

    def noting(state, batch):
        batches.append(batch.tolist())
        return step(state, batch)

    options = {"steps": steps, "checkpoint": checkpoint, "callbacks": [slow_down], "progress": False}
    state, history = fmpt.fit(noting, state, LOADERS[name](), **options)
    return state, history, batches


@pytest.mark.filterwarnings("error:.*(without its history|is not saved)")
@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_folder_resumes(stored, tmp_path):
    name = stored.name
    folder = shutil.copytree(stored, tmp_path / "released")
    want, straight, all_batches = fitted(name, END, tmp_path / "straight")
    state, history, batches = fitted(name, END, folder)
    assert batches == all_batches[STOP:]
    assert history["call"] == straight["call"]
    assert fmpt.read_meta(folder)["progress"] == fmpt.read_meta(tmp_path / "straight")["progress"]
    # Not the same bits: the first steps may have run on another processor.
    torch.testing.assert_close(history["loss"], straight["loss"], rtol=1e-5, atol=0)
    torch.testing.assert_close(fmpt.state_dict(state), fmpt.state_dict(want), rtol=1e-5, atol=0)


@pytest.mark.parametrize(("stored", "other"), [("format1/shuffled", "list"), ("format2/list", "stateful")])
def test_a_stored_folder_refuses_other_data_and_lets_its_own_state_go_on(stored, other, tmp_path):
    def loaded_and_changed(state):
        return fmpt.load(folder, like=state).replace(master={"bias": torch.full((1,), 9.0)})

    folder = shutil.copytree(Path(__file__).parent / stored, tmp_path / "released")
    with pytest.raises(fmpt.CheckpointError, match="other data"):
        fitted(other, END, folder)
    state, history, _ = fitted(other, END, folder, loaded_and_changed)
    assert history["call"] == list(range(1, END + 1)) and abs(state.master["bias"] - 9) < 0.1


def scheduled(root, steps, peak=0.1):
    """format2/scheduled is this, to `STOP`. Its first weights are not seeded."""
    optimizer = fmpt.optim.adamw(fmpt.schedules.cosine(peak, END), weight_decay=lambda name, shape: len(shape) / 10)
    step = fmpt.build_step(lambda model, batch: model(batch).square().mean(), optimizer=optimizer, clip=1.0)
    options = {"validation": [ROWS], "callbacks": [fmpt.callbacks.keep_best(root / "best", mode="max")]}
    state = step.init(torch.nn.Linear(3, 1))
    return fmpt.fit(step, state, [ROWS], steps=steps, checkpoint=root / "run", progress=False, **options)[1]


def test_a_stored_run_knows_its_optimizer_and_its_best_score(tmp_path):
    root = shutil.copytree(Path(__file__).with_name("format2") / "scheduled", tmp_path / "released")
    best = fmpt.read_meta(root / "best")
    with pytest.raises(fmpt.CheckpointError, match="lr follows another schedule"):
        scheduled(root, END, peak=0.2)
    earlier, later = scheduled(root, END)["validation/loss"]
    assert later < earlier == best["validation/loss"] and fmpt.read_meta(root / "best") == best


def test_the_meta_that_is_written_is_still_that_of_format_1(tmp_path):
    released = Path(__file__).with_name("format1")
    fitted("shuffled", STOP, tmp_path)
    assert fmpt.read_meta(tmp_path)["places"] == fmpt.read_meta(released / "shuffled")["places"]
    # The keys of this one are torchdata's, which may change.
    loader = DataPosition(*fmpt.read_meta(released / "stateful")["places"][0]).loader
    assert tagged.encode(tagged.decode(loader)) == loader
