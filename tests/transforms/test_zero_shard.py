import copy
import weakref
from unittest import mock

import pytest
import torch

import fmpt
from benchmarks.scale import sent
from fmpt.runtime.pool import Pool
from fmpt.sharding.layout.flat import storage
from fmpt.state import layout_of
from tests import models
from tests.oracle import law_on, same_bits, tree_map
from tests.ranks import on, rank
from tests.traffic import counted


def deep():
    return models.gpt2(n_layer=16)


def deep_llama():
    return models.llama(num_hidden_layers=16)


def size_of(model):
    return sum(weight.numel() for weight in model.parameters())


@pytest.mark.parametrize(("zero", "expected"), [(0, 14), (1, 2 + 12 / 4), (2, 2 + 12 / 4), (3, 12 / 4)])
def test_bytes_held_between_steps(zero, expected):
    def run():
        state = fmpt.build_step(models.own_loss, amp="bf16", zero=zero).init(deep())
        memories = [tensor.untyped_storage() for tensor in storage(state)]
        held = sum({memory.data_ptr(): memory.nbytes() for memory in memories}.values())
        assert held / size_of(deep()) == pytest.approx(expected, rel=0.05)
        assert fmpt.memory(state).total == held

    on(4, run)


@pytest.mark.any_device
@pytest.mark.parametrize(("amp", "donate", "fused"), [("bf16", True, True), ("fp16", False, False)])
def test_rounding_the_masters_when_they_are_all_gathered_gives_the_bits_of_stored_compute_weights(amp, donate, fused):
    def trained(zero):
        optimizer = fmpt.optim.adamw(0.01) if fused else fmpt.optim.from_torch(torch.optim.RMSprop, lr=0.01)
        torch.manual_seed(0)
        half = fmpt.amp("fp16", init_scale=2**8) if amp == "fp16" else amp
        step = fmpt.build_step(models.own_loss, fmpt.ema(0.5), amp=half, zero=zero, donate=donate, optimizer=optimizer)
        state = step.init(models.llama(), trainable=lambda name: "up_proj" not in name)
        for batch in models.text(2):
            state, _ = step(state, step.shard(batch))
        assert state.step == 2
        return fmpt.state_dict(state), fmpt.state_dict(fmpt.averaged(state))

    assert all(on(2, lambda: same_bits(trained(3), trained(2))))


@pytest.mark.any_device
def test_compute_weights_without_memory_of_their_own_are_read_and_replaced_as_others_are():
    def run():
        name = "model.layers.0.mlp.up_proj.weight" if rank() else "model.layers.0.self_attn.q_proj.weight"
        step = fmpt.build_step(models.own_loss, amp="bf16", zero=3, donate=True)
        state = step.init(models.llama())
        master = state.master[name].clone()
        assert len(master) and same_bits(state.params[name], master.bfloat16())
        assert {field for field, dtype, _ in fmpt.memory(state).bytes if dtype == "bf16"} == set()
        assert same_bits(state.replace(params=state.params).master[name], master)
        doubled = state.replace(params=tree_map(lambda leaf: 2 * leaf, state.params))
        assert same_bits(doubled.master[name], 2 * master.bfloat16().float())
        halved = state.replace(master=tree_map(lambda leaf: leaf / 2, state.master))
        assert same_bits(halved.params[name], (master / 2).bfloat16())

        batch = step.shard(models.text()[0])
        mapped, _ = step(tree_map(torch.clone, state), batch)
        copied, _ = step(copy.deepcopy(state), batch)
        params = state.params
        assert same_bits(step(state, batch)[0], mapped) and same_bits(mapped, copied)
        with pytest.raises(fmpt.StateError, match="donated"):
            params[name]
        assert same_bits(halved.master[name], master / 2)

    on(2, run)


@pytest.mark.parametrize("zero", [2, 3])
@pytest.mark.parametrize("unused", [False, True])
@pytest.mark.sweep(every=2)
def test_a_rank_never_holds_the_whole_gradient_or_all_gathered_weights(zero, unused):
    def run():
        model, live, peak, original = deep(), {}, [0], Pool.empty
        for block in model.transformer.h if unused else ():
            block.idle = torch.nn.Linear(4, 4)

        def empty(*args):
            tensor = original(*args)
            live[id(tensor.untyped_storage())] = tensor.nbytes
            weakref.finalize(tensor.untyped_storage(), live.pop, id(tensor.untyped_storage()))
            peak[0] = max(peak[0], sum(live.values()))
            return tensor

        step = fmpt.build_step(models.own_loss, zero=zero, accum=2, donate=True)
        state = step.init(model)
        with mock.patch.object(Pool, "empty", empty):
            step(state, models.text()[0])
        # Besides this rank's quarter of the sums: three units gathered, one being filled (or four that wait for an
        # unused weight), one being sent and its pieces arriving, and the vectors, which stay throughout.
        sizes = [bucket.size for bucket in layout_of(state).buckets]
        in_flight = (3 * (zero == 3) + (4 if unused else 1) + 2) * max(sizes) + 2 * sizes[0]
        assert size_of(model) / 4 < peak[0] / 4 < size_of(model) / 4 + in_flight < size_of(model)

    on(4, run)


@pytest.mark.parametrize("accum", [1, 3])
@pytest.mark.parametrize("zero", range(4))
@pytest.mark.parametrize(("ranks", "remat"), [(2, False), pytest.param(3, True, marks=pytest.mark.long)])
@pytest.mark.parametrize("make", [deep, pytest.param(deep_llama, marks=pytest.mark.long)])
@pytest.mark.sweep(every=8)
def test_ranks_on_one_path_vote_three_times_and_send_what_the_model_of_traffic_says(make, zero, accum, ranks, remat):
    def run():
        model = make()
        step = fmpt.build_step(models.own_loss, zero=zero, accum=accum, remat=remat, amp="bf16")
        state = step.init(model)
        step(state, models.text()[0])  # with trial runs
        with counted() as calls:
            step(state, models.text()[0])
        assert sum(name == "all_reduce_host" for name, _ in calls) == 3
        shares = {"scatter": (ranks - 1) / ranks, "all_gather_into": (ranks - 1) / ranks, "exchange": ranks - 1}
        total = sum(nbytes * shares.get(name, 0) for name, nbytes in calls)
        assert total / size_of(model) == pytest.approx(sent(zero, ranks, accum), rel=0.08)

    on(ranks, run)


def test_generate_may_end_at_different_lengths_on_different_ranks():
    def run():
        torch.manual_seed(0)
        model, prompt = models.gpt2(), models.text()[0]["input_ids"][rank() :][:1, :3]
        settings = {"max_new_tokens": 1 + 4 * rank(), "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        state = fmpt.build_step(models.own_loss, zero=3).init(model)
        got = fmpt.apply(state, lambda model, ids: model.generate(ids, **settings), prompt)
        assert torch.equal(got, model.eval().generate(prompt, **settings)) and got.shape[1] == 4 + 4 * rank()

    on(3, run)


def test_frozen_weights_are_sharded_in_16_bits():
    def run():
        model = deep().requires_grad_(False)
        model.transformer.ln_f.requires_grad_()
        state = fmpt.build_step(models.own_loss, amp="fp16", zero=3).init(model)
        assert fmpt.memory(state).total / size_of(model) == pytest.approx(1, rel=0.08)

    on(2, run)


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("ranks", "level", "within", "keywords"),
    [
        (4, 3, 2, {"amp": "fp16", "accum": 3, "clip": 0.5}),
        (4, 2, 2, {"amp": "bf16", "offload": True, "donate": True}),
        (4, 1, 2, {"accum": 2}),
        (2, 3, 1, {"amp": "bf16"}),
        (8, 3, 2, {"tp": 2, "accum": 2}),
        pytest.param(8, 2, 2, {"pp": 2, "accum": 3, "amp": "bf16"}, marks=pytest.mark.long),
    ],
)
@pytest.mark.sweep(every=2)
def test_the_law_within_groups(ranks, level, within, keywords):
    zero = fmpt.zero_shard(level, within=within)
    law_on(ranks, models.gpt2, models.own_loss, models.text(2), zero=zero, weight=fmpt.count_tokens, **keywords)


def test_groups_hold_equal_copies_and_meet_once_a_step(tmp_path):
    def run():
        torch.manual_seed(0)
        step = fmpt.build_step(models.own_loss, fmpt.zero_shard(3, within=2), accum=2, weight=fmpt.count_tokens)
        state = step.init(deep())
        with counted() as calls:
            state, _ = step(state, step.shard(models.text()[0]))
        assert sum(nbytes for name, nbytes in calls if name == "all_reduce") == pytest.approx(2 * size_of(deep()), 0.05)
        fmpt.save(state, tmp_path)
        loaded = fmpt.load(tmp_path, fmpt.build_step(len, zero=3).init(deep()))
        assert same_bits(fmpt.state_dict(loaded), fmpt.state_dict(state))
        assert same_bits(fmpt.load(tmp_path, step.init(deep())), state)
        with pytest.raises(fmpt.ConfigError, match=r"within=3 does not divide the 4 running.*within=1, 2, 4"):
            fmpt.build_step(len, fmpt.zero_shard(3, within=3)).init(deep())
        return dict(state.master)

    masters = on(4, run)
    assert same_bits(masters[0], masters[2]) and same_bits(masters[1], masters[3])
    assert not same_bits(masters[0], masters[1])
