"""Each optimizer under each layout, against its torch class or its paper, on gradients that are equal to the bit."""

import copy
import functools

import pytest
import torch
from torch import nn

import fmpt
from fmpt import optim
from tests.optim.papers import Lamb, Lion, Several
from tests.oracle import distance, same_bits, tree_map
from tests.ranks import on, rank, world


class Net(nn.Module):
    """Layers that do not divide over two or three ranks, and weights of 0 and 3 dimensions."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.up, self.down = nn.Embedding(23, 14), nn.Linear(14, 31), nn.Linear(31, 9, bias=False)
        self.late, self.frozen = nn.Linear(5, 5, bias=False), nn.Linear(3, 3).requires_grad_(False)
        self.cube, self.scalar = nn.Parameter(torch.randn(3, 7, 5)), nn.Parameter(torch.tensor(0.5))


def gradients(at):
    """Multiples of 1/64, so that no order of sums can change them."""
    generator, found = torch.Generator().manual_seed(at), {}
    for name, weight in Net().named_parameters():
        if weight.requires_grad and (name != "late.weight" or at in (2, 4)):
            found[name] = torch.randint(-64, 65, weight.shape, generator=generator) / 64
    return found


def linear_loss(model, rows, grads):
    return sum((model.get_parameter(name) * grad).sum() for name, grad in grads.items()) * rows.mean()


def is_hidden(name, shape):
    return len(shape) == 2 and "words" not in name


def muon_and_adamw(model):
    hidden = [weight for name, weight in model.named_parameters() if is_hidden(name, weight.shape)]
    others = [weight for name, weight in model.named_parameters() if not is_hidden(name, weight.shape)]
    return Several(torch.optim.Muon(hidden, lr=0.02), torch.optim.AdamW(others, lr=0.01))


def of_class(cls, ours=None, **settings):
    ours = ours or functools.partial(optim.from_torch, cls)
    return lambda: ours(**settings), lambda model: cls(model.parameters(), **settings)


OPTIMIZERS = {
    "lion": of_class(Lion, optim.lion, lr=0.01, weight_decay=0.1, betas=(0.75, 0.875)),
    "lamb": of_class(Lamb, optim.lamb, lr=0.01),
    "adafactor": of_class(torch.optim.Adafactor, optim.adafactor, lr=0.1, weight_decay=0.1),
    "muon": (lambda: optim.partition({is_hidden: optim.muon(0.02)}, optim.adamw(0.01)), muon_and_adamw),
    "elementwise class": of_class(torch.optim.NAdam, lr=0.01),
    "unknown class": of_class(Lamb, lr=0.01),
    "class with small state": of_class(torch.optim.Adafactor, lr=0.1),
}
LAYOUTS = [
    (1, {}),
    (1, {"offload": True, "donate": True}),
    (2, {}),
    (2, {"zero": 1, "donate": True}),
    (2, {"zero": 3, "offload": True}),
    (2, {"tp": 2}),
    (3, {"zero": 2}),
    (3, {"tp": 3, "donate": True}),
    (4, {"tp": 2, "zero": 3}),
    (4, {"tp": 4, "tp_mode": "2d"}),
    (4, {"tp": 2}),
]


def plain(name, steps):
    model = Net()
    optimizer = OPTIMIZERS[name][1](model)
    for at in range(steps):
        for key, weight in model.named_parameters():
            weight.grad = gradients(at).get(key)
        optimizer.step()
    return model.state_dict()


def run(step, state, steps):
    for at in steps:
        state, _ = step(state, torch.ones(1), gradients(at))
    return state


def assert_plain(state, name, steps):
    got, want, start = fmpt.state_dict(state), plain(name, steps), Net().state_dict()
    for key in state.master:
        # A last bit of Muon's momentum can tip a rounding to bf16, in which it iterates.
        tolerance = 3e-2 if name == "muon" and is_hidden(key, want[key].shape) else 1e-4
        assert distance(got, {key: want[key]}, start) < tolerance, (name, key)


def everything(name, keywords):
    build = functools.partial(fmpt.build_step, linear_loss, optimizer=OPTIMIZERS[name][0]())
    step = build(**keywords)
    state = run(step, step.init(Net()), range(3))
    before = copy.deepcopy(state)
    state, metrics = step(state, torch.tensor([torch.nan if rank() == 0 or "tp" in keywords else 1.0]), gradients(3))
    assert metrics.skipped and same_bits([state.master, state.opt_state], [before.master, before.opt_state])

    fork = run(step, tree_map(torch.clone, state), range(3, 5))
    assert same_bits(run(step, state, range(3, 5)), fork)
    other = build(zero=3 - keywords.get("zero", 0))
    assert_plain(run(other, other.init(fork), range(5, 7)), name, 7)


@pytest.mark.parametrize(("ranks", "keywords"), LAYOUTS, ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sweep(every=8)
def test_steps_skips_forks_and_resharding(name, ranks, keywords):
    on(ranks, everything, name, keywords)


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "keywords"), [(1, {}), (1, {"offload": True}), (2, {"zero": 2})], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sweep(every=3)
def test_on_a_gpu(name, ranks, keywords):
    on(ranks, everything, name, keywords)


@pytest.mark.gpu(simulated=True)
@pytest.mark.parametrize("name", ["lamb", "adafactor", "muon"])
def test_no_step_waits_for_the_gpu(name):
    step = fmpt.build_step(linear_loss, optimizer=OPTIMIZERS[name][0]())
    state, grads = run(step, step.init(Net()), range(3)), tree_map(torch.Tensor.cuda, gradients(2))
    torch.cuda.set_sync_debug_mode("error")
    try:
        state, _ = step(state, torch.ones(1), grads)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert state.step == 4


@pytest.mark.parametrize("name", ["muon", "adafactor", "unknown class"])
def test_a_checkpoint_moves_to_other_ranks(name, tmp_path):
    def part(steps, keywords):
        step = fmpt.build_step(linear_loss, optimizer=OPTIMIZERS[name][0](), **keywords)
        state = step.init(Net())
        state = run(step, fmpt.load(tmp_path, state) if steps.start else state, steps)
        fmpt.save(state, tmp_path)
        assert_plain(state, name, steps.stop)

    on(4, part, range(3), {"tp": 2, "zero": 2})
    on(3, part, range(3, 5), {"zero": 3})
    on(1, part, range(5, 7), {})


def test_each_weight_has_only_its_own_optimizers_slots():
    def bytes_of(optimizer):
        model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
        state = fmpt.build_step(linear_loss, optimizer=optimizer).init(model)
        return fmpt.memory(state).total / 512**2 / 2

    assert bytes_of(optim.adafactor()) == pytest.approx(4, abs=0.1)
    assert bytes_of(optim.partition({"0.weight": optim.muon()}, optim.adamw())) == pytest.approx(10, abs=0.1)


@pytest.mark.parametrize("keywords", [{}, {"zero": 3}, {"tp": 2}])
def test_ranks_share_out_the_whole_weights(keywords):
    def seen_here():
        seen = []

        def update(weight, lr):
            yield weight.whole(lambda whole: seen.append((weight.name, whole.numel())), weight.grad)

        step = fmpt.build_step(
            lambda model, x: model(x).sum(), optimizer=optim.Optimizer("look", update, settings={"lr": 0}), **keywords
        )
        step(step.init(nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(8)))), torch.ones(1, 32))
        return seen

    each = on(4, seen_here)
    assert [len(seen) for seen in each] == [2] * 4
    assert sorted(sum(each, [])) == [(f"{at}.weight", 1024) for at in range(8)]  # noqa: RUF017


@pytest.mark.parametrize("where", ["before a sum", "after a sum", "on a whole weight"])
def test_an_update_that_raises_on_one_rank_raises_on_all(where):
    def run_and_fail():
        armed = [True]

        def fail(here):
            if armed and here == where and rank() == world() - 1:
                raise KeyError(here)

        def update(weight, lr):
            fail("before a sum")
            yield weight.sum(weight.grad)
            fail("after a sum")
            yield weight.whole(lambda master: fail("on a whole weight"), weight.master)

        step = fmpt.build_step(linear_loss, optimizer=optim.Optimizer("mine", update, settings={"lr": 0}), zero=2)
        state = step.init(Net())
        with pytest.raises((KeyError, fmpt.RankError), match=where):
            run(step, state, [0])
        armed.clear()
        assert run(step, state, [0]).step == 1

    on(2, run_and_fail)
