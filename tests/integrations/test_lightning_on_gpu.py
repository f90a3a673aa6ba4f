"""One Lightning script on CUDA, with and without fmpt."""

import pytest
import torch

from tests import cuda
from tests.ranks import on

pytest.importorskip("lightning")
from tests.integrations import test_lightning, test_lightning_hooks
from tests.integrations.test_lightning import Classifier, assert_alike, script

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]


class OnItsGpu(Classifier):
    def training_step(self, batch, batch_idx):
        assert batch[0].device == self.device == torch.device("cuda", torch.cuda.current_device())
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    ("ranks", "layouts", "precision", "tolerance"),
    [(1, [{}], "16-mixed", 5e-3), (2, [{}, {"zero": 3}], "32-true", 2e-5)],
)
def test_the_same_weights_logs_rates_and_steps(ranks, layouts, precision, tolerance, tmp_path):
    cuda.require_gpus(ranks)

    def run():
        options = {"accelerator": "cuda", "precision": precision, "max_epochs": 1}
        want = script(None, tmp_path, OnItsGpu, **options)
        assert want["steps"] == {1: 5, 2: 3}[ranks]
        for keywords in layouts:
            assert_alike(script(keywords, tmp_path, OnItsGpu, **options), want, tolerance)

    on(ranks, run)


def test_a_run_with_dropout_resumes_to_the_same_bits(tmp_path):
    test_lightning.test_a_run_with_dropout_resumes_to_the_same_bits(1, {}, "at an epoch's end", tmp_path)


def test_sync_batchnorm_equals_one_process_on_the_joined_batch(tmp_path):
    cuda.require_gpus(2)
    test_lightning_hooks.test_sync_batchnorm_equals_one_process_on_the_joined_batch(2, {"zero": 3}, tmp_path)


def test_the_stages_of_a_pipeline_are_one_device(tmp_path):
    cuda.require_gpus(2)
    test_lightning.test_ranks_that_split_the_model_are_one_device(2, {"pp": 2}, tmp_path)
