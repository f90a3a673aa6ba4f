"""Spread experts under a script's own loop, and under Lightning."""

import pytest
import torch
import torch.distributed as dist

import fmpt
from tests import models
from tests.experts import mixtures
from tests.experts.mixtures import own
from tests.oracle import distance
from tests.ranks import on, rank, world


def few_rows_on_rank_one(number):
    """Rank 1 calls fewer experts, so it is in backward while rank 0 is still in forward."""
    return models.points(3, rows=1 if rank() % 2 else 9, seed=rank())[number]


@pytest.mark.parametrize(("ranks", "zero"), [(2, 0), (4, 2)])
@pytest.mark.parametrize("kind", [mixtures.Moe, mixtures.ListedMoe])
@pytest.mark.sweep(every=2)
def test_gradients_that_are_zeroed_between_forward_and_backward(kind, ranks, zero):
    def train(model, call):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        attached = call and fmpt.attach(model, optimizer, ep=2, zero=zero)

        def closure(batch):
            loss = models.mse(model, batch)
            optimizer.zero_grad()
            loss.backward()

        for number in range(3):
            if attached:
                attached.run(closure, few_rows_on_rank_one(number))
            else:
                closure(few_rows_on_rank_one(number))
                for weight in model.parameters():
                    weight.grad = (torch.zeros_like(weight) if weight.grad is None else weight.grad) / world()
                    dist.all_reduce(weight.grad)
            optimizer.step()
        if attached:
            attached.detach()
        return model.state_dict()

    def run():
        start, got, want = ((torch.manual_seed(0), own(kind)())[1] for _ in range(3))
        assert distance(train(got, True), train(want, False), start.state_dict()) < 1e-4

    on(ranks, run)
