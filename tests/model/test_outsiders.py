"""A parameter that the loss uses and the state does not hold draws one warning, and keeps the `.grad` that it had."""

import types
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fmpt
from tests import models
from tests.oracle import obeys_law
from tests.ranks import on

GAIN = nn.Parameter(torch.ones(3))


def warnings_of(loss_fn, args=tuple, calls=6, **settings):
    """The loss is also given the number of the call."""
    step, (batch,) = fmpt.build_step(loss_fn, **settings), models.points(1)
    state = step.init(models.mlp(nn.Linear(16, 16)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number in range(1, calls + 1):
            state, _ = step(state, batch, number, *args())
    return [str(each.message) for each in caught if "not trained" in str(each.message)]


def test_every_way_to_reach_one_draws_one_warning_and_leaves_no_gradient():
    head, scale = nn.Linear(3, 1), torch.ones((), requires_grad=True)
    hidden = types.SimpleNamespace(parts=types.SimpleNamespace(head=head))
    losses = [
        lambda model, batch, n: head(model(batch["x"])).mean(),
        lambda model, batch, n: hidden.parts.head(model(batch["x"])).mean(),
        lambda model, batch, n: checkpoint(head, model(batch["x"]), use_reentrant=True).mean(),
        lambda model, batch, n: (head if n > 4 else torch.tanh)(model(batch["x"])).mean(),
        lambda model, batch, n: head.requires_grad_(n > 4)(model(batch["x"])).mean(),
        lambda model, batch, n: sum(row @ GAIN for row in model(batch["x"])) / len(batch["x"]),
        lambda model, batch, n: models.mse(model, batch) * scale,
    ]
    for loss_fn in losses:
        (message,) = warnings_of(loss_fn)
        assert "step.init" in message and "requires_grad_(False)" in message
        assert [each.grad for each in (head.weight, head.bias, GAIN, scale)] == [None] * 4


def test_one_among_the_arguments_keeps_the_gradient_that_it_had():
    def new_head():
        heads.append(nn.Linear(3, 1))
        heads[-1].bias.grad = torch.ones(1)
        return [{"head": heads[-1]}]

    heads = []
    (message,) = warnings_of(lambda model, batch, n, parts: parts["head"](model(batch["x"])).mean(), new_head)
    assert "a Linear module" in message
    assert all(head.weight.grad is None and head.bias.grad == 1 for head in heads)


def test_the_model_is_trained_as_if_it_were_frozen():
    head = nn.Linear(3, 3)
    with pytest.warns(UserWarning, match="not trained"):
        obeys_law(models.mlp, lambda model, batch: head(model(batch["x"])).square().mean(), models.points())


def test_on_several_ranks_only_an_outsider_that_gets_a_gradient_draws_the_warning():
    def run():
        def innocent(model, batch, n):
            inputs.append(batch["x"].requires_grad_())
            with torch.no_grad():
                target = teacher(batch["x"])
            return (frozen(model(batch["x"])) - target).square().mean()

        teacher, frozen, head, inputs = models.mlp(), nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 1), []
        counts = []
        for settings in ({"zero": 3}, {"tp": 2}, {"pp": 2}):
            assert not warnings_of(innocent, calls=2, **settings)
            counts.append(len(warnings_of(lambda model, batch, n: head(model(batch["x"])).mean(), calls=2, **settings)))
        assert head.weight.grad is None
        return counts

    assert on(2, run) == [[1, 1, 0], [1, 1, 1]]  # only the last stage comes to the head
