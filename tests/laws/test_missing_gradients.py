"""A weight that gets no gradient in plain PyTorch gets none here, and so does not decay."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fmpt
from tests import models
from tests.laws.test_unusual_models import Stack
from tests.oracle import law_on


class Ignoring(Stack):
    """Backward comes to the first block, with None."""

    def middle(self, h, x):
        return checkpoint(lambda used, unused: self.blocks[1](used), h, self.blocks[0](h), use_reentrant=True)


@pytest.mark.parametrize(
    "settings", [{"zero": 3}, {"tp": fmpt.tensor_parallel(2, plan={"blocks.*": "column"})}], ids=["zero", "tp"]
)
def test_a_layer_whose_output_gets_no_gradient(settings):
    law_on(2, Ignoring, models.mse, models.points(), decay=0.5, **settings)


@pytest.mark.real_buckets
@pytest.mark.parametrize("zero", [0, 2])
def test_a_weight_that_is_frozen_after_its_use(zero):
    def loss_fn(model, batch):
        model.blocks[1][0].weight.requires_grad = True
        loss = models.mse(model, batch)
        model.blocks[1][0].weight.requires_grad = False
        return loss

    def make():
        return Stack(lambda: torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)))

    law_on(2, make, loss_fn, models.points(), zero=zero)
