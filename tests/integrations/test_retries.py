"""Under Lightning, the Trainer and TRL, a step that runs out of memory ends with stock's weights and logs."""

import itertools
from unittest import mock

import pytest
import torch
from torch import nn

from fmpt.attached.passes import ScriptPasses
from fmpt.sharding.collectives.grad_buffers import LocalGradients
from tests.integrations import test_lightning as lightning_tests
from tests.integrations import test_trainer as trainer_tests
from tests.integrations import test_trl as trl_tests
from tests.integrations.test_trainer import on  # noqa: F401
from tests.integrations.test_trl import saved  # noqa: F401
from tests.ranks import on as on_shared_ranks
from tests.ranks import rank, world
from tests.transforms.budget.test_retries import deep

pytestmark = pytest.mark.filterwarnings("ignore")


def running_out(backward, run, *args, **kwargs):
    """Give `run(...)`, in whose backward of that number the last rank runs out, with some gradients added."""
    backwards, due, failures = itertools.count(), [], []
    run_backward, add = ScriptPasses._run_backward, LocalGradients.add

    def counted(*args):
        if next(backwards) == backward and rank() == world() - 1:
            due.append(True)
        run_backward(*args)

    def failing(*args):
        add(*args)
        if due:
            failures.append(due.pop())
            raise torch.OutOfMemoryError("planted")

    with mock.patch.object(ScriptPasses, "_run_backward", counted), mock.patch.object(LocalGradients, "add", failing):
        result = run(*args, **kwargs)
    assert len(failures) == (rank() == world() - 1)
    return result


class Deep(lightning_tests.Classifier):
    def configure_model(self):
        self.net = self.net or nn.Sequential(nn.Dropout(0.2), deep())

    def training_step(self, batch, batch_idx):
        self.seen.append((batch_idx, 0.0))
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(("ranks", "keywords"), [(1, {"budget": "1TB"}), (2, {"zero": 2})], ids=str)
def test_lightning(ranks, keywords, tmp_path):
    def run():
        want = lightning_tests.script(None, tmp_path / "stock", Deep, max_epochs=1)
        got = running_out(1, lightning_tests.script, keywords, tmp_path / "ours", Deep, max_epochs=1)
        lightning_tests.assert_alike(got, want)

    on_shared_ranks(ranks, run)


def test_the_trainer(tmp_path):
    def run(keywords):
        return trainer_tests.outcome(trainer_tests.made(keywords, tmp_path, num_train_epochs=1))

    trainer_tests.assert_alike(running_out(2, run, {"budget": "1TB"}), run(None))


@pytest.mark.parametrize(
    ("name", "ranks", "backward"),
    [("GRPO", 1, 2), *(pytest.param(*case, marks=pytest.mark.long) for case in [("SFT", 2, 1), ("GRPO", 2, 1)])],
)
def test_trl_logs_once_and_generates_the_same(on, name, ranks, backward, saved, tmp_path):  # noqa: F811
    def run(keywords):
        return trl_tests.run_once(name, keywords, saved, tmp_path, max_steps=2)

    got = on(ranks, lambda: running_out(backward, run, {"zero": 3}))
    trainer_tests.assert_alike(got, on(ranks, lambda: run(None)))
