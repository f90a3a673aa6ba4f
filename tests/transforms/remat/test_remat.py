import weakref

import pytest
import torch
from torch import nn

import fmpt
from tests import models
from tests.oracle import law_on, obeys_law, same_bits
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


class Switched(nn.Linear):
    """Reads an attribute, a dict, a generator, and a buffer that it also changes through a list."""

    def __init__(self):
        super().__init__(6, 6)
        self.register_buffer("seen", torch.ones(()))
        self.aliases, self.flip, self.options, self.calls = [self.seen], False, {"gain": 1.0}, 0
        self.noise = torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        self.aliases[0].add_(0.5)
        y = super().forward(x * self.options["gain"] + torch.rand(6, generator=self.noise).to(x.device))
        return (y.flip(-1) if self.flip else y).mul(self.seen.clone() / self.calls).tanh()


@pytest.mark.parametrize(("ranks", "settings"), [(1, {}), (2, {"zero": 3})])
def test_recomputation_sees_the_model_as_the_first_pass_did(ranks, settings):
    def loss_fn(model, batch):
        hook = model[0][0].register_forward_hook(lambda *args: args[-1] * 2)
        first = models.mse(model, batch)
        hook.remove()
        for block in (model[0][0], model[1][0]):
            block.flip = not block.flip
            block.options["gain"] *= 1.5
        model[1].requires_grad_(False)
        second = models.mse(model, batch)
        model[1].requires_grad_(True)
        return first + second

    def make():
        return nn.Sequential(nn.Sequential(Switched()), nn.Sequential(Switched()), nn.Linear(6, 3))

    law_on(ranks, make, loss_fn, models.points(2), remat=True, **settings)


def test_a_cache_that_the_loss_has_dropped_is_not_kept_for_backward():
    def loss_fn(model, batch):
        output = model(**batch, use_cache=True)
        loss, keys = output.loss, weakref.ref(output.past_key_values.layers[0].keys)
        del output
        assert keys() is None
        return loss

    obeys_law(models.llama, loss_fn, models.text(1), whole_loss=models.own_loss, remat=True)
