"""A frozen reference beside its policy: it gives the same bits, and a `tree_map` moves it towards the policy."""

import copy

import pytest
import torch

import fmpt
from tests import models
from tests.oracle import tree_map
from tests.ranks import on

LAYOUTS = [{}, {"zero": 1, "amp": "bf16"}, {"zero": 2}, {"zero": 3}, {"zero": 3, "amp": "bf16"}, {"tp": 2}]
BATCH = models.text(1, rows=4)[0]


def pair(step, make=models.gpt2, **options):
    torch.manual_seed(0)
    model = make()
    return step.init(model, **options), step.init(copy.deepcopy(model).requires_grad_(False))


def halfway(first, second):
    return tree_map(lambda a, b: (a + b) / 2, first.params, second.params)


def computed_with(state):
    return fmpt.apply(state, lambda model: {name: weight.clone() for name, weight in model.named_parameters()})


def test_a_tree_map_over_both_params_goes_back_into_the_reference():
    def run():
        for keywords in LAYOUTS:
            for trainable in (None, ["transformer.h.1"]):
                step = fmpt.build_step(models.own_loss, **keywords)
                state, reference = pair(step, trainable=trainable)
                state, _ = step(state, BATCH)
                want = tree_map(lambda a, b: (a + b) / 2, computed_with(reference), computed_with(state))
                if trainable and keywords.get("zero") == 3:
                    with pytest.raises(fmpt.StateError, match=r"trainable=\[\]"):
                        halfway(reference, state)
                    state = step.init(state, trainable=[])
                for mixed in (halfway(reference, state), halfway(state, reference)):
                    torch.testing.assert_close(computed_with(reference.replace(params=mixed)), want, rtol=0, atol=0)

    on(2, run)


def test_a_reference_that_took_the_policys_params_outlives_their_donation():
    step = fmpt.build_step(models.own_loss, donate=True)
    state, reference = pair(step)
    state, _ = step(state, BATCH)
    want = fmpt.state_dict(state)
    reference = reference.replace(params=state.params)
    step(state, BATCH)
    torch.testing.assert_close(fmpt.state_dict(reference), want, rtol=0, atol=0)


@pytest.mark.parametrize("make", [models.gpt2, models.llama])
@pytest.mark.parametrize("keywords", [*LAYOUTS, {"amp": "fp16", "zero": 3, "remat": True}], ids=str)
@pytest.mark.sweep(every=5)
def test_a_reference_gives_the_policys_bits_before_any_update(keywords, make):
    def loss_fn(policy, batch, reference):
        inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}
        gaps = {}
        for keep in (0, 5):
            own = policy(**inputs, logits_to_keep=keep).logits
            with torch.no_grad():
                gaps[f"no_grad {keep}"] = (own != reference(**inputs, logits_to_keep=keep).logits).float().mean()
            gaps[f"{keep}"] = (own != reference(**inputs, logits_to_keep=keep).logits).float().mean()
        return own.mean(), gaps

    def run():
        step = fmpt.build_step(loss_fn, **keywords)
        state, reference = pair(step, make)
        _, metrics = step(state, BATCH, reference)
        assert not any(metrics.aux.values()), metrics.aux

    on(2, run)
