"""Operators on weights and moments that a rank holds in part, beside the same on plain tensors."""

import copy
import io
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fmpt
from fmpt.attached.views import attendance, view_of
from fmpt.sharding.comm.group import Group
from tests.ranks import on, rank, world

SHAPE = 13, 22  # which neither shards nor a grid divide
NAME = "0.weight"
ORDERS = 2, 1, 3.5, 0, -1, math.inf, -math.inf


def drawn(seed, like, shape=SHAPE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(like.device)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), "cpu")


def seeded(fill):
    return lambda x, y: (torch.manual_seed(1), fill(x))[1]


def foreach(x, y):
    torch._foreach_mul_([x, x], [2, 3])
    torch._foreach_lerp_([x], [y], 0.25)


def in_inference_mode(x, y):
    with torch.inference_mode():
        x.reshape(-1).to(x.device).flatten()[3:40].add_(1)
        return x.norm()


# Each takes two values of one weight, and may change the first.
LOCAL = {
    "scalars": lambda x, y: x.mul_(0.5).add_(0.1).clamp_(-0.15, 0.3).abs_().sub_(torch.tensor(0.2)),
    "views": lambda x, y: x.lerp_(y, 0.3).addcmul_(x, y, value=2).data.add_(y.detach(), alpha=3),
    "whole tensors": lambda x, y: x.add_(drawn(0, x)).mul_(drawn(1, x, (13, 1))).masked_fill_(drawn(2, x) > 1, 7),
    "flattened": lambda x, y: x.view(-1).mul_(drawn(0, x).view(-1)).add_(y.flatten()),
    "foreach": foreach,
    "out": lambda x, y: torch.maximum(x, y, out=x),
    "fill": lambda x, y: x.zero_().add_(y).copy_(drawn(3, x)),
    "like": lambda x, y: torch.ones_like(x) + x.new_zeros(22),
}
NORMS = {
    "orders": lambda x, y: [torch.linalg.vector_norm(x, order) for order in ORDERS],
    "spellings": lambda x, y: [x.norm(), torch.linalg.norm(x.data), x.view(-1).norm(1, 0, True), x.float().norm("fro")],
    "total": lambda x, y: [nn.utils.get_total_norm([x, y, drawn(0, x)], 3, foreach=each) for each in (None, False)],
}
WHOLE = {
    "reductions": lambda x, y: [x.mean(), x.norm(dim=1), (x * y).sum(), x.abs().max().item(), x[2:].norm()],
    "indexing": lambda x, y: [x[3], x[:, [1, 5]], x.T[2].tolist(), x.view(torch.int32)[0] > 0, x.cpu().numpy() + 0],
    "slices": lambda x, y: [x[:5].zero_(), x.T[3].copy_(y[:, 0]), x.__setitem__(y > 0.1, 2)],
    "across": lambda x, y: x.add_(y[0]).tril_().copy_(x.flip(0)),
    "copies": lambda x, y: [x.clone(), copy.deepcopy(x), saved_and_loaded(x), torch._foreach_add([x, y], 1)],
    "printing": lambda x, y: list(map(ord, f"{x.zero_().add_(2)} {x[0, 0]:.3f}")),
    "random": seeded(lambda x: nn.init.trunc_normal_(nn.init.kaiming_uniform_(x)[4:])),
    "inference": in_inference_mode,
}
ONE = [{}, {"amp": "bf16", "offload": True}, {"amp": "bf16", "compact": fmpt.compact(32, 32)}]
TWO = [{"zero": 3}, {"zero": 3, "amp": "bf16"}, {"tp": 2}, {"zero": 1}, {"zero": 2, "amp": "bf16", "offload": True}]
TWO += [{"pp": 2}]
FOUR = [{"zero": 3, "pp": 2}, {"zero": 3, "tp": 2}, {"zero": 1, "tp": 2, "amp": "bf16"}, {"tp": 4, "tp_mode": "2d"}]
FOUR += [{"zero": fmpt.zero_shard(3, within=2)}]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(22, 13), nn.Tanh(), nn.Linear(13, 3))


def stepped(keywords):
    model = network()
    attached = fmpt.attach(model, torch.optim.Adam(model.parameters(), 0.01), **keywords)
    attached.backward(lambda x: model(x).float().square().mean(), torch.ones(2, 22))
    attached.step()
    return model, attached


def moment_of(attached, key):
    return view_of(attached.holder, lambda: attached.state.opt_state[key], NAME, f"the {key} of {NAME}")


def whole(flat):
    bucket = flat.layout.buckets[flat.layout.named[NAME].bucket]
    (values,) = (values for weight, values in flat.full_tensors(bucket) if weight.name == NAME)
    return values.to(flat.layout.device, copy=True)


def plain(result):
    if isinstance(result, list):
        return list(map(plain, result))
    return result.clone() if isinstance(result, torch.Tensor) else result


def compare_operators(layouts):
    for keywords in layouts:
        model, attached = stepped(keywords)
        state = attached.state
        first = whole(state.master)
        weight, moment = model[0].weight.data, moment_of(attached, "exp_avg")
        pairs = [(weight, state.master, moment), (moment, state.opt_state["exp_avg"], weight)]
        for x, flat, y in pairs:
            for name, operator in (LOCAL | NORMS | WHOLE).items():
                x.copy_(first)
                y.copy_(drawn(9, first))
                want = first.clone()
                result = operator(want, drawn(9, first))
                message = f"{name} under {keywords}: {{}}".format
                torch.testing.assert_close(plain(operator(x, y)), result, msg=message)
                torch.testing.assert_close(whole(flat), want, msg=message)
                assert torch.equal(whole(state.params), whole(state.master).to(state.params[NAME].dtype)), message("")
        assert torch.equal(model[0].bias, fmpt.state_dict(state)["0.bias"].to(first.device))


@pytest.mark.any_device
@pytest.mark.parametrize(("ranks", "layouts"), [(1, ONE), (2, TWO), pytest.param(4, FOUR, marks=pytest.mark.long)])
def test_operators_give_what_they_give_on_plain_tensors(ranks, layouts):
    on(ranks, compare_operators, layouts)


def test_elementwise_changes_send_nothing_and_norms_send_only_themselves():
    def run():
        for keywords in ({"zero": 3, "amp": "bf16"}, {"tp": 2}):
            model, attached = stepped(keywords)
            weight, moment = model[0].weight.data, moment_of(attached, "exp_avg")
            with mock.patch.object(Group, "_start", side_effect=AssertionError):
                for operator in LOCAL.values():
                    operator(weight, moment), operator(moment, weight)
            with mock.patch.object(Group, "all_gather", autospec=True, side_effect=Group.all_gather) as all_gather:
                for operator in NORMS.values():
                    operator(weight, moment)
                assert max(call.args[1].numel() for call in all_gather.mock_calls) == 2

    on(2, run)


def test_padding_stays_out_of_an_update():
    def run():
        norms = []
        for keywords in ({}, {"tp": 2}):
            model, attached = stepped(keywords)
            for weight in model.parameters():
                weight.data.add_(0.3)
            attached.backward(lambda x: model(x).square().mean(), torch.ones(2, 22) / 9)  # noqa: B023
            norms.append(attached.step().grad_norm)
        torch.testing.assert_close(*norms)

    on(2, run)


@pytest.mark.parametrize("read", [lambda x: x.norm(), print], ids=["norm", "print"])
def test_a_read_on_one_rank_raises_on_all_and_names_the_way_round(read):
    def run():
        model, attached = stepped({"zero": 3})
        with pytest.raises(fmpt.Error, match=r"on all ranks.*whole_weights"):
            if rank() == 0:
                read(model[0].weight)
            attached.backward(lambda x: model(x).sum(), torch.ones(2, 22))
        with attached.whole_weights():
            if rank() == 0:
                read(model[0].weight)

    on(2, run)


def test_at_level_2_under_amp_one_rank_reads_16_bits_and_all_ranks_the_masters():
    def run():
        model, attached = stepped({"zero": 2, "amp": "bf16"})
        exact = fmpt.state_dict(attached.state)[NAME]
        for _ in range(2):
            if rank() == 0:
                with mock.patch.object(attendance, "PATIENCE", 0.05):
                    assert torch.equal(model[0].weight, exact.bfloat16().float())
                    assert torch.equal(saved_and_loaded(model.state_dict())[NAME], exact.bfloat16().float())
            dist.barrier()
            assert torch.equal(model[0].weight, exact) and torch.equal(model.state_dict()[NAME], exact)
        if rank() == 0:
            with mock.patch.object(attendance, "PATIENCE", 0.05), pytest.raises(fmpt.ModelError, match="16 bits"):
                model.state_dict()[NAME].mul_(2)
                model[0].weight.sum()

    on(2, run)


DIFFERING = [
    lambda x: x.mul_(1 + rank()),
    lambda x: rank() or x.zero_(),
    lambda x: x.add_(drawn(rank(), x)),
    lambda x: x.mul_(torch.eye(22)[rank()]),
    lambda x: x[0].fill_(rank()),
]


def test_ranks_that_make_different_changes_are_told():
    def run():
        model, attached = stepped({"zero": 3})
        for change in DIFFERING:
            for look in (model[0].weight.sum, attached.whole_weights().__enter__):
                change(model[0].weight.data)
                with pytest.raises(fmpt.RankError, match=r"different changes to 0\.weight"):
                    look()

    on(2, run)


def test_random_fills_and_broadcasts_give_rank_zeros_values():
    def run():
        for keywords in ({"zero": 3}, {"zero": 1}):
            model, _ = stepped(keywords)
            weight = model[0].weight.data
            torch.manual_seed(rank())
            weight.normal_()
            assert torch.equal(weight, drawn(0, weight))
            dist.all_reduce(weight)
            dist.broadcast(weight, 1, async_op=True).wait()
            assert torch.equal(weight, world() * drawn(0, weight))

    on(2, run)


def test_what_would_change_the_memory_is_refused():
    model, _ = stepped({})
    weight = model[0].weight
    for change in (weight.data.t_, lambda: weight.data.resize_(3), lambda: setattr(weight, "data", weight.data[1:])):
        with pytest.raises(fmpt.ModelError, match=r"0\.weight"):
            change()
