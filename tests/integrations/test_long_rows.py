"""The front ends take `tile` and `remat`'s options, and give the stock result."""

import contextlib
import importlib
from unittest import mock

import pytest
import torch

import fmpt
from fmpt.integrations.lightning import FmptStrategy
from tests.integrations import test_trainer
from tests.integrations.test_skipping import fitted, with_saliency
from tests.integrations.test_trainer import assert_alike, on, outcome  # noqa: F401
from tests.transforms.tile.test_tile import with_lora

pytestmark = pytest.mark.filterwarnings("ignore")
SAVING = fmpt.remat(offload=True, keep_attention=True)


@contextlib.contextmanager
def tiling_an_mlp():
    parts = importlib.import_module("fmpt.transforms.tile.parts")
    with mock.patch.object(parts, "run_in_tiles", wraps=parts.run_in_tiles) as runs:
        yield
    assert any(call.args[1].name.endswith("mlp") for call in runs.call_args_list)


@pytest.mark.parametrize(
    ("ranks", "keywords", "changes"),
    [
        (1, {"remat": SAVING}, {}),
        (1, {}, {"gradient_checkpointing": True, "model": with_lora}),
        pytest.param(2, {"zero": 3, "remat": True}, {}, marks=pytest.mark.long),
    ],
    ids=["remat", "their checkpointing", "sharded"],
)
def test_the_trainer(on, tmp_path, ranks, keywords, changes):  # noqa: F811
    def run(keywords):
        return outcome(test_trainer.made(keywords, tmp_path, max_steps=2, **changes))

    def both():
        with tiling_an_mlp():
            got = run({"tile": 8, **keywords})
        assert_alike(got, run(None))

    on(ranks, both)


@pytest.mark.parametrize("remat", [False, SAVING], ids=str)
def test_lightning(remat):
    with tiling_an_mlp():
        got = fitted(with_saliency, FmptStrategy(tile=32, remat=remat))
    torch.testing.assert_close(got, fitted(with_saliency, "auto"), rtol=1e-4, atol=1e-5)
