"""A step with a budget keeps within it from its first call, and gives the result of one without."""

import pickle
import warnings

import pytest
import torch
from torch import nn

import fmpt
from benchmarks import common
from fmpt.transforms.budget import resident
from tests import models
from tests.oracle import distance, law_on, plain, trained
from tests.ranks import on, own_ranks, rank
from tests.transforms.budget.test_retries import peak_of, with_one_long_row


@pytest.mark.parametrize(
    ("written", "size"),
    [
        ("20GB", 20 * 10**9),
        ("20 GiB", 20 * 2**30),
        ("1.5g", 15 * 10**8),
        (" 512Mi ", 2**29),
        ("4096 B", 4096),
        (20 * 10**9, 20 * 10**9),
        (2e10, 20 * 10**9),
    ],
)
def test_the_ways_to_write_a_size(written, size):
    assert fmpt.budget(written).settings["limit"] == size


def test_a_step_with_a_budget_prints_it_and_can_be_pickled():
    step = pickle.loads(pickle.dumps(fmpt.build_step(models.mse, budget="20GiB", optimizer=fmpt.optim.sgd(0.1))))
    assert "limit=20.0 GiB" in str(step)


@pytest.mark.any_device
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_budget_that_the_state_exceeds_is_refused_before_any_pass(ranks):
    def run():
        step = fmpt.build_step(lambda model, batch: 1 / 0, budget="2KB")
        with pytest.raises(fmpt.ConfigError, match=r"budget is 2.0 KiB.* for the state.*zero=3 on more ranks"):
            step(step.init(models.mlp()), models.points(1)[0])

    on(ranks, run)


@pytest.mark.gpu
def test_a_budget_without_room_for_two_states_asks_for_donation():
    state = fmpt.build_step(models.mse).init(models.mlp(width=256))
    step = fmpt.build_step(models.mse, budget=1.8 * fmpt.memory(state).total)
    with pytest.raises(fmpt.ConfigError, match="Pass donate=True"):
        step(state, models.points(1)[0])


@pytest.mark.any_device
def test_an_ample_budget_obeys_the_law():
    law_on(2, models.llama, models.own_loss, models.text(2), budget="1TB", zero=3, amp="bf16", accum=2, fuse=True)


def llama():
    torch.manual_seed(0)
    return models.llama(num_hidden_layers=4, max_position_embeddings=256, use_cache=False)


@pytest.mark.gpu(simulated=True)
def test_the_peak_on_a_gpu_is_within_each_budget():
    batches = with_one_long_row()
    want, _ = plain(llama(), models.own_loss, batches, lambda weights: torch.optim.SGD(weights, 0.1))
    roomy = fmpt.build_step(models.own_loss, optimizer=fmpt.optim.sgd(0.1), donate=True)
    most = peak_of(roomy, roomy.init(llama()), batches[1])
    for share, way in [(1.1, None), (0.5, "batches run"), (0.1, "remat")]:
        state = roomy.init(llama())
        budget = torch.cuda.memory_allocated() + int(share * most)
        step = fmpt.build_step(models.own_loss, optimizer=fmpt.optim.sgd(0.1), donate=True, budget=budget)
        torch.cuda.reset_peak_memory_stats()
        with warnings.catch_warnings(action="error"):
            for batch in batches:
                state, _ = step(state, batch)
        assert torch.cuda.max_memory_allocated() <= budget and torch.cuda.get_per_process_memory_fraction() == 1
        assert ("exceeds the budget" in str(step)) == bool(way) and (way or "") in str(step)
        assert distance(fmpt.state_dict(state), trained(want), llama().state_dict()) < 1e-4


def test_a_process_on_the_cpu_keeps_within_its_budget():
    def run():
        def make():
            torch.manual_seed(0)
            return nn.Sequential(*(nn.Sequential(nn.Linear(6, 2048), nn.Tanh(), nn.Linear(2048, 6)) for _ in range(4)))

        def loss_fn(model, batch):
            return (model(batch) - batch).square().mean()

        batch = torch.randn(6000, 6)  # whose activations take 200 MB
        warm = fmpt.build_step(loss_fn, accum=2)
        warm(warm.init(make()), batch[:8])
        resident.make_room(0, 0)
        budget = resident.held() + 80 * 2**20
        step = fmpt.build_step(loss_fn, optimizer=fmpt.optim.sgd(0.1), budget=budget)
        state = step.init(make())
        common.reset_peak()
        for _ in range(2):
            state, _ = step(state, batch)
        assert common.memory_now(peak=True) <= budget
        want, _ = plain(make(), loss_fn, [batch] * 2, lambda weights: torch.optim.SGD(weights, 0.1))
        assert common.memory_now(peak=True) > budget, "the batch fits as it is"
        assert distance(fmpt.state_dict(state), trained(want), make().state_dict()) < 1e-4

    with own_ranks(1) as group:
        group.run(run)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_batch_that_only_just_fits_on_one_rank_is_cut_finer_unless_that_changes_the_result(ranks, dropout):
    def run():
        seen = []

        def loss_fn(model, batch):
            seen.append(len(batch["input_ids"]))
            if rank() == 0 and seen[-1] > 16:
                resident.trims += 2
            return models.own_loss(model, batch)

        ids = torch.randint(models.VOCABULARY, (64, 16), generator=torch.Generator().manual_seed(rank()))
        batch = {"input_ids": ids, "labels": ids}
        weights = []
        for budget in (None, "1TB"):
            step = fmpt.build_step(loss_fn, optimizer=fmpt.optim.sgd(0.1), budget=budget)
            torch.manual_seed(0)
            state = step.init(models.gpt2(dropout), seed=0)
            sizes = []
            for _ in range(6):
                state, _ = step(state, batch)
                sizes.append(seen[-1])
            weights.append(fmpt.state_dict(state))
        assert sizes == ([64] * 6 if dropout else [64, 64, 32, 32, 16, 16])
        torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-6)

    on(ranks, run)
