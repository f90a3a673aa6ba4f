import pytest
import torch
from torch import nn

import fmpt
from tests import models
from tests.oracle import same_bits
from tests.ranks import on


def normed():
    def block():
        linear = nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))
        return nn.Sequential(linear, nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Tanh())

    model = models.mlp(block(), block())
    model[0].requires_grad_(False)
    return model


@pytest.mark.parametrize("settings", [{}, {"zero": 3, "amp": "bf16", "accum": 2}, {"tp": 2, "amp": "fp16"}])
def test_changes_no_bit_under_dropout_batchnorm_and_a_cache(settings):
    def run():
        cases = [(normed(), models.mse, models.points(2, 12)), (models.gpt2(0.2), models.own_loss, models.text(2))]
        for model, loss_fn, batches in cases:
            steps = [fmpt.build_step(loss_fn, remat=remat, **settings) for remat in (False, True)]
            states = [steps[0].init(model)] * 2
            for batch in batches * 3:
                states = [step(state, step.shard(batch))[0] for step, state in zip(steps, states, strict=True)]
            assert same_bits(*states) and states[0].step > 0

    on(2, run)


def test_keeps_fewer_activations():
    def saved(remat):
        sizes = []

        def loss_fn(model, batch):
            with torch.autograd.graph.saved_tensors_hooks(
                lambda x: (sizes.append(x.numel()), x.detach())[1], lambda x: x
            ):
                return model(**batch).loss

        step = fmpt.build_step(loss_fn, remat=remat)
        step(step.init(models.gpt2(n_layer=4)), models.text()[0])
        return sum(sizes)

    assert saved(True) < saved(fmpt.remat(blocks="mlp")) < saved(False)
    assert saved(True) < saved(False) / 5


def test_blocks_that_cannot_be_found():
    with pytest.warns(UserWarning, match="no repeated blocks"):
        fmpt.build_step(models.mse, remat=True).init(nn.Linear(2, 2))
    with pytest.raises(fmpt.ConfigError, match=r"'mpl' matches nothing.*transformer\.h\.\*\.mlp"):
        fmpt.build_step(models.mse, fmpt.zero_shard(3, blocks="mpl")).init(models.gpt2())
