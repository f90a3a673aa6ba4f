"""What ranks hold and send under `ep`, and that none hangs when they differ or fail."""

import functools
import gc
import itertools
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import fmpt
from fmpt.sharding.collectives.dispatch import Dispatcher
from fmpt.sharding.comm import mesh
from fmpt.sharding.comm.sequencer import Sequencer
from fmpt.state import layout_of
from fmpt.step.step import recipe_of, variant
from fmpt.transforms.budget.search import Experience
from tests import models
from tests.experts import mixtures
from tests.experts.mixtures import lora, own, qlora, qwen
from tests.oracle import distance, obeys_law, plain, same_bits, trained
from tests.programs import LONG
from tests.ranks import on, rank
from tests.sharding.test_failures import FAILURES, OutOfMemory, is_close, is_last
from tests.traffic import calls_of

TEXT = models.text(2, 8, 10)
UP = "model.layers.0.mlp.experts.gate_up_proj"


def started(make, loss_fn=models.own_loss, **keywords):
    torch.manual_seed(0)
    step = fmpt.build_step(loss_fn, optimizer=fmpt.optim.sgd(0.1, momentum=0.9), **keywords)
    return step, step.init(make())


def test_a_rank_holds_its_own_experts_and_zero_shards_them_among_those_with_the_same():
    def run():
        torch.manual_seed(0)
        whole = qwen().get_parameter(UP).detach()
        own_experts = whole.chunk(2)[rank() % 2]
        assert torch.equal(started(qwen, ep=2)[1].params[UP], own_experts)
        _, state = started(qwen, ep=2, zero=3)
        shares = [None] * 4
        torch.distributed.all_gather_object(shares, state.params[UP])
        assert torch.equal(torch.cat(shares[rank() % 2 :: 2]), own_experts.flatten())
        listed = started(own(mixtures.ListedMoe), models.mse, ep=2)[1].params
        assert [at for at in range(4) if listed[f"1.experts.{at}.0.weight"].numel()] == [[0, 1], [2, 3]][rank() % 2]

    on(4, run)


@pytest.mark.parametrize(
    ("make", "keywords"),
    [
        (qwen, {"zero": 3}),
        (qwen, {"zero": 2, "accum": 2, "remat": True}),
        (qlora(), {"quantize": "nf4", "unpad": True}),
    ],
)
def test_only_tokens_travel_once_each_way_and_nothing_is_voted_on(make, keywords):
    def run():
        step, state = started(make, ep=2, **keywords)
        batch = step.shard(TEXT[0])
        with calls_of(Dispatcher, "fetch") as fetch:
            for _ in range(3):
                state, _ = step(state, batch)
        with calls_of(Dispatcher, "start") as start, calls_of(Sequencer, "_vote_for") as vote:
            step(state, batch)
        assert not fetch.called and vote.call_count == 1
        return start.call_count

    assert on(2, run) == [2 * 2 * keywords.get("accum", 1)] * 2


@pytest.mark.parametrize("kind", [mixtures.Moe, mixtures.ListedMoe, mixtures.GroupedMoe, mixtures.EinsumMoe])
def test_no_weight_travels_for_products_that_are_written_by_hand(kind):
    def run():
        step, state = started(own(kind), models.mse, ep=2, amp="bf16", zero=3)
        with calls_of(Dispatcher, "fetch") as fetch, calls_of(Dispatcher, "start") as start:
            step(state, step.shard(models.points(1)[0]))
            fmpt.apply(state, torch.inference_mode()(models.mse), models.points(1)[0])
        assert start.called and not fetch.called

    on(2, run)


def to_the_first_two():
    """No token goes to the experts of rank 1."""
    model = qwen()
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, args, out: (*out[:2], out[2].argsort(-1)))
    return model


@pytest.mark.parametrize(("ranks", "zero"), [(2, 0), (4, 3)])
def test_ranks_with_idle_experts_other_numbers_of_microbatches_or_no_rows(ranks, zero):
    def run():
        torch.manual_seed(0)
        start = {name: weight.clone() for name, weight in trained(to_the_first_two()).items()}
        step, state = started(to_the_first_two, ep=2, zero=zero, clip=0.1)
        shares = [[[0, 1, 2], [3], [4, 5]], [[6, 7]], [], []], [[], [[0, 1, 2, 3], [4, 5, 6, 7]], [], []]
        for batch, by_rank in zip(TEXT, shares, strict=True):
            pieces = [{key: values[rows] for key, values in batch.items()} for rows in by_rank[rank()] or [[]]]
            state, _ = step(state, fmpt.Microbatches(pieces))
        torch.manual_seed(0)
        sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
        want, _ = plain(to_the_first_two(), models.own_loss, TEXT, sgd, clip=0.1)
        assert distance(fmpt.state_dict(state), trained(want), start) < 1e-4

    on(ranks, run)


def test_ranks_generate_different_lengths():
    def run():
        _, state = started(qwen, ep=2)
        torch.manual_seed(0)
        options = {"max_new_tokens": 2 + 4 * rank(), "do_sample": False}
        prompt = TEXT[0]["input_ids"][rank(), None, :4]
        got = fmpt.apply(state, lambda model: model.generate(prompt, **options))
        assert torch.equal(got, qwen().eval().generate(prompt, **options))

    on(2, run)


@pytest.mark.parametrize(
    ("ranks", "keywords"), [(2, {}), (4, {"zero": 3}), pytest.param(4, {"tp": 2}, marks=pytest.mark.long)]
)
def test_a_rank_that_fails_at_any_allocation_hangs_nobody(ranks, keywords):
    def run():
        step, state = started(functools.partial(qwen, num_hidden_layers=1), ep=2, **keywords)
        batch = step.shard(TEXT[0])
        want, _ = step(state, batch)
        for at in itertools.count(0, 1 if LONG else 29):
            try:
                with OutOfMemory(at if is_last() else -1) as mode:
                    new, _ = step(state, batch)
            except FAILURES as error:
                assert "planted" in str(error)
                new, _ = step(state, batch)
            assert is_close(new, want, keywords)
            if mesh.join().world.anywhere(is_last() and mode.left >= 0):
                return at
            recipe_of(step).observed(state).pop((Experience, True), None)  # or later calls would allocate more often

    assert min(on(ranks, run)) > 100


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_an_error_in_the_loss_while_serving_or_in_a_reduce_hook_reaches_all_ranks(kind):
    def loss_fn(model, batch):
        if batch.pop("fails").any() and rank() == 1:
            raise ValueError("planted")
        return models.own_loss(model, batch)

    def reduce(inner, bucket):
        if rank() and "experts" in bucket.names[0]:
            raise ValueError("planted")
        return inner(bucket)

    def run():
        step, state = started(qwen, loss_fn, ep=2)
        good, bad = (step.shard(TEXT[0] | {"fails": torch.full((8,), flag)}) for flag in (False, True))
        want, _ = step(state, good)
        with pytest.raises((ValueError, fmpt.RankError), match="planted"):
            step(state, bad)
        failing = mock.patch("fmpt.experts.tasks.Mlp.backward", side_effect=kind("planted"))
        with failing if rank() else nullcontext(), pytest.raises((kind, fmpt.RankError)):
            step(state, good)
        with pytest.raises((ValueError, fmpt.RankError), match="planted"):
            variant(step, [fmpt.Transform("failing", reduce=reduce)])(state, good)
        assert same_bits(step(state, good)[0], want)

    on(2, run)


def with_decay(model, batch):
    return models.own_loss(model, batch) + sum(weight.square().sum() for weight in model.parameters()) / 100


def with_a_penalty(model, batch):
    x = batch["x"].clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope.square().mean()


def with_a_hook(model, batch):
    for name, weight in model.named_parameters():
        if "experts" in name and weight.requires_grad:
            weight.register_hook(lambda grad: 3 * grad)
    return models.own_loss(model, batch)


@pytest.mark.parametrize(
    ("ranks", "make", "loss_fn", "batches", "keywords"),
    [
        (2, qwen, with_decay, TEXT, {}),
        (2, own(mixtures.ListedMoe), with_a_penalty, models.points(2), {}),
        (2, own(mixtures.Moe), with_a_penalty, models.points(2), {"zero": 3}),
        (4, lora(), with_a_hook, TEXT[:1], {"tp": 2}),
    ],
)
def test_what_needs_a_whole_weight_or_its_gradient_gets_it(ranks, make, loss_fn, batches, keywords):
    on(ranks, lambda: obeys_law(make, loss_fn, batches, ep=2, **keywords) and None)


def test_a_long_note_arrives_whole():
    def run():
        notes = [bytes([rank(), to]) * (5000 * ((rank() + to) % 2)) for to in range(4)]
        got = mesh.join().world.trade_bytes(notes)
        assert got == [bytes([sender, rank()]) * (5000 * ((rank() + sender) % 2)) for sender in range(4)]

    on(4, run)


@pytest.mark.parametrize("keywords", [{"ep": 2}, {"zero": 3}], ids=str)
def test_a_loss_that_is_kept_does_not_keep_the_weights(keywords):
    def run():
        kept = []

        def loss_fn(model, batch):
            kept.append(models.own_loss(model, batch))
            return kept[-1]

        step, state = started(qwen, loss_fn, **keywords)
        old = weakref.ref(state.params.stored[layout_of(state).named[UP].bucket].untyped_storage())
        state, _ = step(state, step.shard(TEXT[0]))
        gc.collect()
        assert kept and old() is None

    on(2, run)
