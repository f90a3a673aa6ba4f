"""Drawn sequences of fit, save, load, export, freezing, resharding and restarts, over a few folders.

Whatever a call has accepted can be read back exactly, and nothing that it was not asked to replace has changed.
`Sequences` keeps its own record of what the state and each folder should hold. `Job` is a user's process.
"""

import dataclasses
import shutil
import tempfile
from pathlib import Path

import hypothesis.strategies as st
import peft
import pytest
import safetensors.torch
import torch
from hypothesis import settings
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn

import fmpt
from tests import models
from tests.programs import LONG
from tests.ranks import on

pytestmark = pytest.mark.filterwarnings("ignore")
(BATCH,) = models.points(1, rows=4)
FOLDERS = "a", "b", "c"
NOTES = "notes.txt", "checkpoint-000001/notes.txt"
LAYOUTS = [
    {},
    {"zero": 3},
    {"amp": "bf16", "zero": 1},
    {"amp": "bf16", "zero": 3, "compact": fmpt.compact(32, 32)},
    {"amp": "fp16", "zero": 2},
]
TRAINED = [("lora_",), ("lora_", "norm"), ("lora_", "last"), ("lora_", "first", "norm", "last")]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(6, 16), nn.LayerNorm(16), nn.Linear(16, 3)
        nn.init.normal_(self.norm.weight)  # so that two bases differ in what no initialiser draws
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += self.training
        return self.last(self.norm(self.first(x)).tanh())


def base(seed):
    torch.manual_seed(seed)
    return Net()


def adapted(seed):
    return peft.get_peft_model(base(seed), peft.LoraConfig(r=2, target_modules=["first"], init_lora_weights=False))


def is_trained(trained, name):
    return any(part in name for part in trained)


class Job:
    """What one rank holds. Each method that gives a state's values is one of the user's calls."""

    def start(self, seed, trained, layout):
        self.step = fmpt.build_step(models.mse, optimizer=fmpt.optim.sgd(0.1), **LAYOUTS[layout])
        self.state = self.step.init(adapted(seed), trainable=lambda name: is_trained(trained, name))

    def rebuild(self, trained, layout):
        self.step = fmpt.build_step(models.mse, optimizer=fmpt.optim.sgd(0.1), **LAYOUTS[layout])
        self.state = self.step.init(self.state, trainable=lambda name: is_trained(trained, name))

    def fit(self, folder, steps):
        rows = []
        options = {"checkpoint": folder, "checkpoint_every": 2} if folder else {}
        self.state, _ = fmpt.fit(
            self.step, self.state, [BATCH] * 3, steps=steps, shard=True, log=rows.append, progress=False, **options
        )
        return len(rows)

    def save(self, folder, options):
        fmpt.save(self.state, folder, **options)

    def load(self, folder):
        self.state = fmpt.load(folder, like=self.state)

    def export(self, folder, merge):
        fmpt.export(self.state, folder, merge=merge)

    def values(self):
        return fmpt.state_dict(self.state), int(self.state.calls)


JOB = Job()
REFUSED = "refused"


def in_job(method, *args):
    try:
        return getattr(JOB, method)(*args)
    except fmpt.CheckpointError as error:
        return REFUSED, str(error)


def is_refusal(result):
    return isinstance(result, tuple) and result[0] == REFUSED


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """What a state should hold."""

    seed: int
    trained: tuple
    tensors: dict
    calls: int = 0
    ancestors: tuple = ()

    def is_start_of(self, tensors, calls_before):
        frozen = [name for name in tensors if not is_trained(self.trained, name) and not name.endswith("calls")]
        return self.calls == calls_before and all(torch.equal(tensors[name], self.tensors[name]) for name in frozen)


@dataclasses.dataclass
class Folder:
    """What a folder should hold."""

    checkpoint: Snapshot | None = None
    saved_by: str | None = None  # "save", "series" or "fit"


def assert_equal(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def kind_of(path):
    """Say whose a file is: the user's, a checkpoint's, an export's, or one that an export has set aside."""
    if path.name == "notes.txt":
        return "user"
    if path.parts[1].startswith(("fmpt-", "checkpoint-")):
        return "checkpoint"
    return "aside" if path.parts[1].startswith("replaced-") else "export"


class Sequences(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.folders = {name: Folder() for name in FOLDERS}
        self.steps = 0

    def teardown(self):
        shutil.rmtree(self.root)

    def files(self):
        return {path.relative_to(self.root): path.read_bytes() for path in self.root.rglob("*") if path.is_file()}

    def call(self, method, *args, may_change=None):
        """Run a method of `Job` on every rank. It `may_change` one kind of file in one folder, unless it refuses."""
        before = self.files()
        results = on(self.ranks, in_job, method, *args)
        assert len(set(map(is_refusal, results))) == 1
        after = self.files()
        for path in before.keys() | after.keys():
            assert not path.name.endswith(".tmp") and not path.parent.name.endswith(".tmp")
            is_asked_for = (path.parts[0], kind_of(path)) == may_change and not is_refusal(results[0])
            is_set_aside = method == "export" and kind_of(path) == "aside" and path not in before
            assert is_asked_for or is_set_aside or before.get(path) == after.get(path), f"{method} has changed {path}"
        return results[0]

    def accepted(self, method, *args):
        result = self.call(method, *args)
        assert not is_refusal(result), result

    @initialize(ranks=st.sampled_from([1, 1, 2]), trained=st.sampled_from(TRAINED), layout=st.integers(0, 4))
    def begin(self, ranks, trained, layout):
        self.restart(0, ranks, trained, layout)
        for notes in NOTES:
            (self.root / "a" / notes).parent.mkdir(exist_ok=True)
            (self.root / "a" / notes).write_text("mine")

    @rule(
        seed=st.sampled_from([0, 0, 1]),
        ranks=st.sampled_from([1, 1, 2]),
        trained=st.sampled_from(TRAINED),
        layout=st.integers(0, 4),
    )
    def restart(self, seed, ranks, trained, layout):
        self.ranks, self.layout = ranks, layout
        self.accepted("start", seed, trained, layout)
        self.now = Snapshot(seed, trained, adapted(seed).state_dict())

    @rule(trained=st.sampled_from(TRAINED))
    def freeze_or_thaw(self, trained):
        self.accepted("rebuild", trained, self.layout)
        self.now = dataclasses.replace(self.now, trained=trained, ancestors=(*self.now.ancestors, self.now))

    @rule(layout=st.integers(0, 4))
    def reshard(self, layout):
        self.layout = layout
        self.accepted("rebuild", self.now.trained, layout)

    @rule(name=st.sampled_from([None, *FOLDERS]))
    def fit(self, name):
        self.steps += 1
        folder = self.folders.get(name, Folder())
        taken = self.call("fit", name and self.root / name, self.steps, may_change=(name, "checkpoint"))
        if is_refusal(taken):
            assert folder.checkpoint is not None, taken
            assert folder.checkpoint is not self.now or folder.saved_by != "fit", taken
            return
        tensors, calls = self.call("values")
        start, held = self.now, folder.checkpoint
        descends = held is None or held is start or held in start.ancestors
        if not descends or not start.is_start_of(tensors, calls - taken):
            assert held is not None and held.is_start_of(tensors, calls - taken), "it has lost a state or a checkpoint"
            assert held.seed == start.seed, "another base's run was resumed"
            start = held
        assert taken and tensors["base_model.model.calls"] > start.tensors["base_model.model.calls"]
        self.now = Snapshot(start.seed, start.trained, tensors, calls, (*start.ancestors, start))
        folder.checkpoint, folder.saved_by = self.now, "fit"
        self.read_back(name)

    @rule(name=st.sampled_from(FOLDERS), frozen=st.sampled_from([True, False, None]), keep=st.sampled_from([None, 1]))
    def save(self, name, frozen, keep):
        folder = self.folders[name]
        saved_by = "series" if keep else "save"
        result = self.call("save", self.root / name, {"frozen": frozen, "keep": keep}, may_change=(name, "checkpoint"))
        if is_refusal(result):
            assert folder.saved_by not in (None, saved_by), result
            return
        folder.checkpoint, folder.saved_by = self.now, saved_by
        self.read_back(name)

    def read_back(self, name):
        """A new process, which has the base that the run started from, gets what was saved."""
        if name is None:
            return
        want, job = self.folders[name].checkpoint, Job()
        job.start(want.seed, want.trained, 0)
        job.load(self.root / name)
        assert_equal(job.values(), (want.tensors, want.calls))

    @precondition(lambda self: any(folder.checkpoint for folder in self.folders.values()))
    @rule(data=st.data(), ranks=st.sampled_from([1, 2]), layout=st.integers(0, 4), is_same_base=st.booleans())
    def restart_and_load(self, data, ranks, layout, is_same_base):
        name = data.draw(st.sampled_from([name for name in FOLDERS if self.folders[name].checkpoint]))
        want = self.folders[name].checkpoint
        self.restart(want.seed if is_same_base else 1 - want.seed, ranks, want.trained, layout)
        result = self.call("load", self.root / name)
        if is_refusal(result):
            assert not is_same_base, result
        else:
            self.now = want

    @rule(name=st.sampled_from(FOLDERS), merge=st.booleans())
    def export(self, name, merge):
        folder = self.root / name
        other = folder / ("adapter_model.safetensors" if merge else "model.safetensors")
        of_the_other_kind = other.read_bytes() if other.exists() else None
        result = self.call("export", folder, merge, may_change=(name, "export"))
        assert not is_refusal(result), result
        assert of_the_other_kind is None or of_the_other_kind in map(Path.read_bytes, folder.rglob(other.name))
        if merge:
            assert not other.exists()
            want = adapted(self.now.seed)
            want.load_state_dict(self.now.tensors)
            assert_equal(
                safetensors.torch.load_file(folder / "model.safetensors"), want.merge_and_unload().state_dict()
            )
        else:
            assert_equal(peft.PeftModel.from_pretrained(base(self.now.seed), folder).state_dict(), self.now.tensors)

    @invariant()
    def the_state_is_as_recorded(self):
        for values in on(self.ranks, in_job, "values"):
            assert_equal(values, (self.now.tensors, self.now.calls))


TestSequences = Sequences.TestCase
TestSequences.settings = settings(max_examples=300 if LONG else 5, stateful_step_count=30 if LONG else 25)
