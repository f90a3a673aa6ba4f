"""A sharded model is all-gathered once for a generation, where it fits, and never held for anything else."""

import contextlib
import copy
import weakref
from unittest import mock

import pytest
import torch

import fmpt
from fmpt.runtime.pool import Pool
from fmpt.sharding.collectives import rereads
from fmpt.state import layout_of
from tests import models
from tests.ranks import on, rank
from tests.traffic import counted

PROMPTS = torch.arange(3, 15).view(4, 3)


def deep(make=models.llama):
    torch.manual_seed(0)
    return make(n_layer=8) if make is models.gpt2 else make(num_hidden_layers=8)


def complete(model, length):
    settings = {"max_new_tokens": length, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(input_ids=PROMPTS.to(model.device), **settings)


def by_hand(model, length):
    ids = PROMPTS.to(model.device)
    for _ in range(length):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(2)], 1)
    return ids


def gathered(state, fn, *args):
    """The result, and how many times the model was all-gathered for it."""
    layout = layout_of(state)
    with counted() as calls:
        result = fmpt.apply(state, fn, *args)
    whole = sum(bucket.form(bucket.size, layout.device).nbytes for bucket in layout.buckets)
    return result.cpu(), sum(nbytes for name, nbytes in calls if name == "all_gather_into") / whole


@contextlib.contextmanager
def buffers_alive():
    """Gives a function that counts the bytes of all-gathered weights that something still holds."""
    buffers, original = [], Pool.brief

    def brief(*args):
        tensor = original(*args)
        buffers.append((weakref.ref(tensor.untyped_storage()), tensor.nbytes))
        return tensor

    with mock.patch.object(Pool, "brief", brief):
        yield lambda: sum(nbytes for storage, nbytes in buffers if storage() is not None)


@pytest.mark.any_device
def test_the_traffic_does_not_grow_with_the_length_unless_a_rank_lacks_room():
    def run():
        for model in (deep(), deep(models.gpt2)):
            state = fmpt.build_step(models.own_loss, zero=3).init(model)
            length = 1 + 7 * rank()
            want = complete(model.eval(), length)
            got, times = gathered(state, complete, length)
            assert torch.equal(got, want) and times == 1
            got, times = gathered(state, by_hand, length + 2)
            assert torch.equal(got[:, :-2], want) and times < 2.5
            with mock.patch.object(rereads, "free_memory", return_value=rank() << 40):
                got, times = gathered(state, complete, length)
            assert torch.equal(got, want) and times > 7

    on(2, run)


def test_weights_are_held_for_generation_alone_and_the_gradient_after_it_is_right():
    def run():
        model = deep(models.gpt2)
        size = sum(weight.nbytes for weight in model.parameters())
        held = {}

        def loss_fn(model, length):
            with torch.no_grad():
                model(PROMPTS)
                held["forward"] = alive()
            ids = complete(model, int(length))
            held["generation"] = alive()
            loss = model(ids, labels=ids).loss
            held["training"] = alive()
            return loss

        step = fmpt.build_step(loss_fn, zero=3, weight=lambda batch: 1)
        state = step.init(model)
        for _ in range(2):  # the second call may start from what the first has learnt
            with buffers_alive() as alive:
                grads = step.gradients(state, torch.tensor(2 + 3 * rank()))
            assert max(held["forward"], held["training"]) < size / 2 and held["generation"] > size * 0.9
        sum(loss_fn(model, length) / 2 for length in (2, 5)).backward()
        want = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        torch.testing.assert_close(grads.norm, want)

    on(2, run)


def test_a_script_generates_and_trains_in_one_call():
    def run():
        model, plain = deep(), deep()
        size = sum(weight.nbytes for weight in model.parameters())
        attached = fmpt.attach(model, torch.optim.SGD(model.parameters(), 0.5), zero=3)
        optimizer = torch.optim.SGD(plain.parameters(), 0.5)

        def train(length):
            ids = complete(model, int(length))
            held = alive()
            torch.distributed.all_reduce(torch.zeros(1))  # as a front end gathers its rewards
            loss = model(ids, labels=ids).loss
            assert alive() < size / 2 < held
            loss.backward()

        for _ in range(2):
            with buffers_alive() as alive:
                attached.run(train, torch.tensor(1 + 4 * rank()))
            attached.step()
            for ids in [complete(plain, length) for length in (1, 5)]:
                (plain(ids, labels=ids).loss / 2).backward()
            optimizer.step()
            optimizer.zero_grad()
        attached.detach()
        torch.testing.assert_close(model.state_dict(), plain.state_dict())

    on(2, run)


def test_an_error_on_one_rank_reaches_the_one_that_asks_for_the_weights():
    def run():
        state = fmpt.build_step(models.own_loss, zero=3).init(deep())
        with pytest.raises(fmpt.RankError if rank() else ZeroDivisionError):
            fmpt.apply(state, lambda model: complete(model, 4 // rank()))
        assert gathered(state, complete, 4)[1] == 1

    on(2, run)


@pytest.mark.parametrize(
    ("ranks", "keywords"),
    [(2, {"quantize": "nf4", "amp": "bf16"}), pytest.param(4, {"tp": 2}, marks=pytest.mark.long)],
)
def test_an_adapted_model_generates_as_it_does_unsharded(ranks, keywords):
    peft = pytest.importorskip("peft")

    def run():
        model = peft.get_peft_model(deep(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        step = fmpt.build_step(models.own_loss, zero=3, **keywords)
        unsharded = fmpt.build_step(models.own_loss, **keywords).init(copy.deepcopy(model))
        length = 1 + 4 * step.data_rank
        got, times = gathered(step.init(model), complete, length)
        assert torch.equal(got, fmpt.apply(unsharded, complete, length)) and times == 1

    on(ranks, run)
