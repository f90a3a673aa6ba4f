"""Hooks, weights and rates that a step would otherwise pass over in silence."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fmpt
from tests import models
from tests.oracle import law_on, obeys_law, same_bits, tree_map
from tests.ranks import on

(BATCH,) = models.points(1)
LAYOUTS = [(1, {}), (2, {"zero": 3}), (2, {"tp": 2}), (4, {"tp": 4, "tp_mode": "2d"})]


@pytest.mark.parametrize(("ranks", "settings"), LAYOUTS)
def test_a_hook_sees_the_whole_gradient_of_a_weight(ranks, settings):
    def loss_fn(model, batch):
        loss = models.own_loss(model, batch)
        for layer in (model.model.layers[0].mlp.up_proj, model.lm_head):
            layer.weight.register_hook(lambda grad: grad.flip(0).tril())
        return loss

    law_on(ranks, models.llama, loss_fn, models.text(1), weight=fmpt.count_tokens, **settings)


@pytest.mark.parametrize(("ranks", "settings"), LAYOUTS[:3])
def test_hooks_that_cannot_work_are_refused(ranks, settings):
    def once(model, batch):
        if not hasattr(model, "hooked"):
            model.hooked = True
            model[2].weight.register_hook(torch.neg)
        return models.mse(model, batch)

    def after_accumulation(model, batch):
        model[2].weight.register_post_accumulate_grad_hook(len)
        return models.mse(model, batch)

    def run():
        for loss_fn, words in [
            (once, "gradient hook on 2.weight"),
            (after_accumulation, "accumulate hook on 2.weight"),
        ]:
            step = fmpt.build_step(loss_fn, **settings)
            with pytest.raises(fmpt.ModelError, match=words):
                step(step(step.init(models.mlp()), BATCH)[0], BATCH)
        model = models.mlp()
        model[0].bias.register_post_accumulate_grad_hook(len)
        with pytest.raises(fmpt.ModelError, match=r"0\.bias has a gradient hook"):
            step.init(model)

    on(ranks, run)


def test_a_modules_backward_hook_sees_whole_gradients_under_tp():
    def make():
        model = models.llama()
        model.model.layers[0].mlp.up_proj.register_full_backward_pre_hook(lambda _, grads: (grads[0].flip(-1),))
        return model

    law_on(2, make, models.own_loss, models.text(1), weight=fmpt.count_tokens, tp=2)


@pytest.mark.any_device
def test_a_weight_that_gets_no_gradient_is_named():
    def cut_off(model, batch):
        return model[2:](checkpoint(model[0], batch["x"], use_reentrant=True)).mean()

    step = fmpt.build_step(cut_off)
    state = step.init(models.mlp())
    with pytest.warns(UserWarning, match=r"No gradient has reached 0\.(weight|bias), 0\.(weight|bias) in 1 update"):
        fmpt.fit(step, state, [BATCH], progress=False)
    with pytest.warns(UserWarning, match="No gradient has reached 0.* in 2 update"):
        for _ in range(3):
            state, _ = step(state, BATCH)
    step = fmpt.build_step(models.mse)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "No gradient")
        fmpt.fit(step, step.init(models.mlp()), [BATCH] * 3, progress=False)


@pytest.mark.any_device
def test_a_rate_that_is_not_a_number_reaches_no_weight():
    step = fmpt.build_step(models.mse, donate=True)
    state, nan = step.init(models.mlp()), torch.tensor(math.nan)
    for spoilt in (state.replace(lr_factor=nan), tree_map(lambda x: nan if x is state.lr_factor else x, state)):
        with pytest.raises(fmpt.StateError, match="lr_factor is nan"):
            step(spoilt, BATCH)
    before = fmpt.state_dict(state)
    state, metrics = step.update(state, step.gradients(state, BATCH).times(nan))
    assert metrics.skipped and same_bits(fmpt.state_dict(state), before)


def test_an_offset_into_the_storage_of_a_weight_is_refused():
    def loss_fn(offset):
        return lambda model, batch: model[2].weight.as_strided((3, 3), (1, 1), offset(model[2].weight)).sum()

    obeys_law(models.mlp, loss_fn(lambda weight: weight.storage_offset() + 2), [BATCH])
    with pytest.raises(fmpt.ModelError, match=r"as_strided on 2\.weight with storage_offset=2"):
        obeys_law(models.mlp, loss_fn(lambda weight: 2), [BATCH])


def test_a_sparse_buffer_is_refused_and_a_sparse_attribute_works():
    def make():
        model = models.mlp()
        model.graph = torch.eye(10).roll(1, 0).to_sparse()
        return model

    def loss_fn(model, batch):
        return models.mse(model, {**batch, "x": model.graph @ batch["x"]})

    obeys_law(make, loss_fn, [BATCH])
    model = nn.Linear(2, 2)
    model.register_buffer("graph", torch.eye(2).to_sparse())
    with pytest.raises(fmpt.ModelError, match=r"buffer graph is torch\.sparse_coo"):
        fmpt.build_step(loss_fn).init(model)
