"""One script for the Hugging Face Trainer on CUDA, with and without fmpt."""

import pytest

from tests import cuda
from tests.ranks import world

pytest.importorskip("trl")
from tests.integrations.test_trainer import assert_alike, lora, made, on, outcome  # noqa: F401

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]
CASES = {
    "fp16": (1, [{}], {"fp16": True}, 5e-3),
    "levels": (2, [{}, {"zero": 3, "fuse": True, "unpad": True}], {}, 5e-5),
    "lora": (2, [{"zero": 3}], {"model": lora, "gradient_checkpointing": True}, 5e-5),
}


@pytest.mark.parametrize("name", CASES)
def test_the_same_weights_logs_rates_and_steps(name, on, tmp_path):  # noqa: F811
    ranks, layouts, options, tolerance = CASES[name]
    cuda.require_gpus(ranks)

    def trained(keywords):
        trainer = made(keywords, tmp_path, use_cpu=False, num_train_epochs=1, optim="adamw_torch", **options)
        assert trainer.args.device.type == "cuda"
        return outcome(trainer)

    def run():
        want = trained(None)
        assert want["steps"] == {1: 3, 2: 2}[world()]
        for keywords in layouts:
            assert_alike(trained(keywords), want, tolerance)

    on(ranks, run)


@pytest.mark.parametrize(
    ("keywords", "options"),
    [({"pp": 2}, {"model": lora, "fp16": True}), pytest.param({"cp": 2}, {}, marks=pytest.mark.long)],
)
def test_a_group_of_ranks_is_one_device(keywords, options, on, tmp_path):  # noqa: F811
    cuda.require_gpus(2)

    def trained(keywords):
        found = outcome(made(keywords, tmp_path, use_cpu=False, max_steps=2, optim="adamw_torch", **options))
        return found | {"weights": {name: weight.cpu() for name, weight in found["weights"].items()}}

    assert_alike(on(2, trained, keywords), trained(None), 5e-3 if options else 5e-5)
