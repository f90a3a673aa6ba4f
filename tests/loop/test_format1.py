"""A folder that a released `fit` wrote resumes in every later version, with the same next batches.

Each folder in format1/ is `fitted(name, STOP, checkpoint=folder)` under fmpt 0.1. Never write them again: add new ones
for a new format.
"""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import fmpt
from fmpt.checkpoint import tagged
from fmpt.loop.data import DataPosition

STOP = 4  # one batch into the second pass, so that no generator stands where its seed puts it
END = 8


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


LOADERS = {
    "shuffled": lambda: DataLoader(Drawing(), 2, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "stateful": lambda: StatefulDataLoader(Counting(), 2, sampler=DistributedSampler(range(6), 1, 0)),
}


def slow_down(run):
    run.memory["calls"] = [*run.memory.get("calls", []), run.calls]
    run.state = run.state.replace(lr_factor=1 / len(run.memory["calls"]))


def fitted(name, steps, checkpoint):
    torch.manual_seed(0)
    step = fmpt.build_step(lambda model, batch: model(batch).square().mean())
    state = step.init(torch.nn.Linear(3, 1), seed=0)
    batches = []

    def noting(state, batch):
        batches.append(batch.tolist())
        return step(state, batch)

    options = {"steps": steps, "checkpoint": checkpoint, "callbacks": [slow_down], "progress": False}
    state, history = fmpt.fit(noting, state, LOADERS[name](), **options)
    return state, history, batches


@pytest.mark.filterwarnings("error:.*(other data|without its history|is not saved)")
@pytest.mark.parametrize("name", LOADERS)
def test_a_folder_of_format_1_resumes(name, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("format1") / name, tmp_path / "released")
    want, straight, all_batches = fitted(name, END, tmp_path / "straight")
    state, history, batches = fitted(name, END, folder)
    assert batches == all_batches[STOP:]
    assert history["call"] == straight["call"]
    assert fmpt.read_meta(folder)["progress"] == fmpt.read_meta(tmp_path / "straight")["progress"]
    # Not the same bits: the first steps may have run on another processor.
    torch.testing.assert_close(history["loss"], straight["loss"], rtol=1e-5, atol=0)
    torch.testing.assert_close(fmpt.state_dict(state), fmpt.state_dict(want), rtol=1e-5, atol=0)


def test_what_is_written_is_still_format_1(tmp_path):
    released = Path(__file__).with_name("format1")
    fitted("shuffled", STOP, tmp_path)
    assert fmpt.read_meta(tmp_path)["places"] == fmpt.read_meta(released / "shuffled")["places"]
    # The keys of this one are torchdata's, which may change.
    loader = DataPosition(*fmpt.read_meta(released / "stateful")["places"][0]).loader
    assert tagged.encode(tagged.decode(loader)) == loader
