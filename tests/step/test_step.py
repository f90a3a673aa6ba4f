"""The step's guarantees: purity, weighting, skips and precision."""

import contextlib
import copy
import functools
import gc
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fmpt
from fmpt.runtime import scalars
from fmpt.step.grads import raw_sums
from tests import models
from tests.oracle import distance, leaves, obeys_law, plain, same_bits, tree_map
from tests.ranks import on, rank, world

SETTINGS = [
    {},
    {"zero": 1, "amp": "bf16", "accum": 2},
    {"zero": 2, "amp": "fp16"},
    {"zero": 3, "remat": True, "offload": True},
]
everywhere = pytest.mark.parametrize(
    ("ranks", "settings"), [(n, settings) for n in (1, 2, 3, 4) for settings in SETTINGS]
)


def noisy():
    torch.manual_seed(0)
    return models.mlp(nn.BatchNorm1d(16), nn.Dropout(0.3))


def step_for(settings, loss_fn=models.mse, **more):
    if settings.get("amp") == "fp16":
        settings = {**settings, "amp": fmpt.amp("fp16", init_scale=2**8)}
    return fmpt.build_step(loss_fn, **settings, **more)


@everywhere
@pytest.mark.sweep(every=2)
def test_pure(ranks, settings):
    def run():
        model, step = noisy(), step_for(settings)
        batch, other = map(step.shard, models.points(2, rows=17))
        state, _ = step(step.init(model), other)
        copies, generator = copy.deepcopy((state, batch, model.state_dict())), torch.get_rng_state()
        first, metrics = step(state, batch)
        step(step(first, other)[0], other)
        assert same_bits(step(state, batch)[0], first) and not metrics.skipped
        assert same_bits(step_for(settings)(tree_map(torch.clone, state), batch)[0], first)
        assert same_bits(step_for(settings, donate=True)(copy.deepcopy(state), batch)[0], first)
        assert not same_bits(first.master, state.master) and not same_bits(first.buffers, state.buffers)

        def fails(model, batch):
            batch["x"].add_(model(batch["x"]).sum().detach())
            raise KeyError("mine")

        with pytest.raises(KeyError, match="mine"):
            step_for(settings, fails, donate=True)(state, batch)
        assert same_bits((state, batch, model.state_dict()), copies)
        assert torch.equal(torch.get_rng_state(), generator)
        assert all(weight.grad is None for weight in model.parameters())
        assert same_bits(step(state, batch)[0], first)
        return first.buffers

    buffers = on(ranks, run)
    assert all(same_bits(each, buffers[0]) for each in buffers)


@everywhere
@pytest.mark.sweep(every=2)
def test_a_skip_on_one_rank_leaves_no_mark_on_any(ranks, settings):
    def run():
        optimizer = fmpt.optim.adamw(fmpt.schedules.linear(0.1, 0, 10))
        for donate in (False, True):
            step, (good, bad) = step_for(settings, optimizer=optimizer, donate=donate), models.points(2, rows=17)
            state, _ = step(step.init(noisy()), step.shard(good))
            before = copy.deepcopy(state)
            after, metrics = step(state, step.shard(models.poisoned(bad)))
            assert metrics.skipped and (int(after.step), int(after.calls)) == (1, 2) and after.rng != before.rng
            for field in ("master", "params", "opt_state", "buffers", "step", "lr_factor"):
                assert same_bits(getattr(after, field), getattr(before, field)), field
            assert after.scaler.scale == (2**7 if settings.get("amp") == "fp16" else 1)
            assert step(after, step.shard(good))[1].lr == pytest.approx(0.09)

    on(ranks, run)


def masked_mean(model, batch):
    assert batch["mask"].sum() > 0, "called on a microbatch that weighs nothing"
    return ((model(batch["x"]) - batch["y"]).square().sum(1) * batch["mask"]).sum() / batch["mask"].sum()


@everywhere
@pytest.mark.sweep(every=2)
def test_short_uneven_and_empty_microbatches_and_ranks(ranks, settings):
    def run():
        masks = [[1, 0, 0, 0, 0, 0, 0], [1, 1], [0, 0, 0, 1, 1, 0, 1, 1, 1], [1]]
        batches = [{**models.points(1, len(mask), at)[0], "mask": torch.tensor(mask)} for at, mask in enumerate(masks)]
        keywords = {**settings, "accum": 3, "weight": lambda batch: batch["mask"].sum()}
        step, state = obeys_law(lambda: models.mlp(nn.Linear(16, 16)), masked_mean, batches, lr=0.02, **keywords)
        after, metrics = step(state, step.shard({**batches[0], "mask": torch.zeros(7)}))
        assert metrics.skipped and metrics.weight == 0 and metrics.loss == 0
        assert same_bits((after.scaler, after.master, after.step), (state.scaler, state.master, state.step))

    on(ranks, run)


@pytest.mark.parametrize("zero", range(4))
def test_microbatches_may_differ_in_number_and_shape_between_ranks(zero):
    def run():
        (whole,) = models.points(1, rows=9)
        cuts = [[(0, 1), (1, 4), (4, 4), (4, 6)], [], [(6, 9)]][rank()]
        pieces = fmpt.Microbatches({key: value[a:b] for key, value in whole.items()} for a, b in cuts)

        def loss_fn(model, batch):
            return models.mse(model, batch), {"mean": batch["x"].mean(), "nested": (2, batch["y"].mean())}

        torch.manual_seed(0)
        model, step = models.mlp(), fmpt.build_step(loss_fn, zero=zero, accum=7, optimizer=fmpt.optim.sgd(0.1))
        state = step.init(model)
        evaluation, (state, metrics) = step.evaluate(state, pieces), step(state, pieces)
        want, [(loss, _)] = plain(model, models.mse, [whole], functools.partial(torch.optim.SGD, lr=0.1))
        torch.testing.assert_close(fmpt.state_dict(state), dict(want.state_dict()))
        aux = {"aux/mean": whole["x"].mean().item(), "aux/nested/0": 2, "aux/nested/1": whole["y"].mean().item()}
        assert evaluation.as_dict() == pytest.approx({"loss": loss, "weight": 9, **aux}, abs=1e-6)
        assert metrics.aux["nested"][0] == pytest.approx(2) and metrics.aux["mean"].shape == ()

    on(3, run)


@pytest.mark.parametrize(("ranks", "zero"), [(1, 0), (2, 0), (3, 1), (3, 2), (2, 3)])
def test_gradients_are_summed_in_fp32(ranks, zero):
    def run():
        # 1 + 2^-12 is not a bf16 value, so a 16-bit sum would lose every small row.
        x = torch.tensor([1.0] + [2.0**-12] * (8 * ranks - 1))[:, None]
        step = fmpt.build_step(
            lambda m, x: (m["w"] * x).mean(), amp="bf16", zero=zero, accum=8, optimizer=fmpt.optim.sgd(1)
        )
        state, _ = step(step.init({"w": torch.zeros(1, 1)}), step.shard(x))
        assert fmpt.state_dict(state)["w"].item() == pytest.approx(-x.mean().item(), rel=1e-6)

    on(ranks, run)


@pytest.mark.parametrize("width", [16, 1100])  # the wider weight is taken by a hook
@pytest.mark.parametrize("amp", ["bf16", fmpt.amp("fp16", init_scale=4)])
def test_one_microbatch_on_one_rank_keeps_its_gradient_in_16_bits_and_transforms_see_fp32(amp, width):
    seen = []

    def adjust(inner, state, grads):
        seen.append(({total.dtype for total in raw_sums(grads).buckets}, {part.dtype for part in grads.sums.values()}))
        return inner(state, grads)

    def loss_fn(model, batch):  # its count is a power of two, as a guess at it is
        return F.mse_loss(model(batch["x"])[:, :2], batch["y"][:, :2])

    step = fmpt.build_step(loss_fn, fmpt.Transform("see", adjust=adjust), amp=amp, optimizer=fmpt.optim.sgd(1))
    state, (batch,) = step.init(models.mlp(width=width)), models.points(1, rows=8)
    once = step(state, batch)[0]
    # Halving the seed is exact in bf16, so two equal microbatches add up in fp32 to the same bits.
    twice = step(state, fmpt.Microbatches([batch, batch]))[0]
    assert seen == [({state.params["0.weight"].dtype}, {torch.float32}), ({torch.float32}, {torch.float32})]
    # In fp16 it is exact but for the few values that become subnormal.
    start, tolerance = fmpt.state_dict(state), 0 if amp == "bf16" else 1e-3
    assert distance(fmpt.state_dict(twice), fmpt.state_dict(once), start) <= tolerance


def test_inputs_and_buffers_are_never_cast_and_masters_are_always_fp32():
    model = models.mlp(nn.BatchNorm1d(16), nn.LayerNorm(16)).half()
    model.register_buffer("table", torch.tensor([1 + 2.0**-20]))

    def loss_fn(model, batch):
        assert batch["x"].dtype == model.table.dtype == model[2].weight.dtype == torch.float32
        assert type(model) is nn.Sequential and model[0].weight.dtype == dtype
        return models.mse(model, batch)

    for amp, dtype in [(fmpt.amp("fp16", init_scale=64), torch.float16), (None, torch.float32)]:  # noqa: B007
        step = fmpt.build_step(loss_fn, amp=amp)
        state, metrics = step(step.init(model), models.points()[0])
        assert not metrics.skipped and state.buffers["table"] == 1 + 2.0**-20
        assert {leaf.dtype for leaf in leaves(state.master)} == {torch.float32}
    assert state.master["0.weight"].data_ptr() == state.params["0.weight"].data_ptr()


def test_a_large_token_count_does_not_overflow_fp16():
    step = fmpt.build_step(models.mse, amp=fmpt.amp("fp16", init_scale=2**12), accum=2, weight=lambda batch: 2**20)
    _, metrics = step(step.init(models.mlp()), models.points()[0])
    assert not metrics.skipped and metrics.weight == 2**21


def test_dropout_differs_between_ranks_microbatches_and_steps_and_follows_the_seed():
    def run(seed):
        masks = []

        def loss_fn(model, batch):
            masks.append(tuple(F.dropout(torch.ones(64)).tolist()))
            return models.mse(model, batch)

        step, batch = fmpt.build_step(loss_fn, accum=2), models.points()[0]
        state = step.init(models.mlp(), seed=seed)
        step(state, batch)
        masks.clear()  # of the trial runs
        step(step(state, batch)[0], batch)
        return masks

    first = on(2, run, 1)
    assert len({*first[0], *first[1], *on(2, run, 2)[0]}) == 12 and on(2, run, 1) == first


def test_init_takes_rank_zeros_weights_and_buffers():
    def run():
        torch.manual_seed(rank())
        model = models.mlp(nn.BatchNorm1d(16)).to(torch.bfloat16 if rank() else torch.float32)
        model[1].running_mean.normal_()
        model[0].requires_grad_(False)
        return model.state_dict(), fmpt.state_dict(fmpt.build_step(models.mse, zero=3).init(model))

    (want, first), (_, second) = on(2, run)
    torch.testing.assert_close([first, second], [dict(want)] * 2, rtol=0, atol=0)


def test_evaluate_and_apply_run_in_eval_mode():
    model, step, (batch,) = noisy(), fmpt.build_step(models.mse, accum=3), models.points(1)
    state = step.init(model)
    loss, aux = step.evaluate(state, batch)
    torch.testing.assert_close(loss, models.mse(model.eval(), batch).detach())
    output, weight = fmpt.apply(state, lambda model, x: (model(x), model[0].weight), x=batch["x"])
    assert torch.equal(output, model(batch["x"])) and not output.requires_grad and aux == {}
    weight.zero_()
    assert state.params["0.weight"].any()
    assert step(state, batch)[0].buffers["1.num_batches_tracked"] == 1
    with pytest.warns(UserWarning, match="eval mode"):
        step.init(model)


@pytest.mark.parametrize("settings", [{}, {"zero": 3, "amp": "bf16"}, {"tp": 2}])
def test_inference_mode_outside_or_inside_a_call_spoils_nothing(settings):
    def run():
        step, (batch,) = fmpt.build_step(models.mse, **settings), models.points(1)
        state = step.init(noisy())
        with torch.inference_mode():
            outside = step.evaluate(state, batch).loss
            fmpt.apply(state, models.mse, batch)
        inside = fmpt.apply(state, torch.inference_mode()(lambda m: models.mse(m, batch) + 0 * m[0].weight.t().sum()))
        assert inside == pytest.approx(float(outside)) and not step(state, batch)[1].skipped

    on(2, run)


class Reads(TorchDispatchMode):
    """Counts scalar reads of values that were computed while it was on, as a GPU would have to wait for."""

    def __init__(self):
        super().__init__()
        self.made, self.waits = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (
            torch.ops.aten._local_scalar_dense.default,
            torch.ops.aten.is_nonzero.default,
            torch.ops.aten.equal.default,
        ):
            self.waits += any(args[0] is made for made in self.made)
        self.made.append(op(*args, **(kwargs or {})))
        return self.made[-1]


NAME = "as_number_on_cpu"


@contextlib.contextmanager
def scalars_as_on_a_gpu():
    """`as_number_on_cpu` leaves tensors as they are, in every module that uses it."""
    real = scalars.as_number_on_cpu
    users = [m for name, m in sys.modules.items() if name.startswith("fmpt") and vars(m).get(NAME) is real]
    with contextlib.ExitStack() as stack:
        for module in users:
            stack.enter_context(mock.patch.object(module, NAME, lambda value: value))
        yield


@pytest.mark.parametrize("amp", [None, fmpt.amp("fp16", init_scale=3, min_scale=3)])
def test_scalars_come_out_alike_as_numbers_and_as_tensors(amp):
    step = fmpt.build_step(lambda m, b: (m["w"] * b).sum(1).mean(), amp=amp, clip=1.0)
    ones, start = torch.ones(1, 4), step.init({"w": torch.zeros(4)}).replace(lr_factor=0.3)
    batches = [ones, ones * torch.nan, ones[:0], ones * torch.inf, ones * 3e38, ones]

    def run():
        states, figures = [start], []
        for batch in batches:
            state, metrics = step(states[-1], batch)
            states.append(state)
            figures.append(vars(metrics))
        broken = start.replace(scaler=start.scaler._replace(scale=0.0))
        return [leaves(state) for state in states], figures, vars(step(broken, ones)[1])

    numbers = run()
    with scalars_as_on_a_gpu():
        torch.testing.assert_close(run(), numbers, equal_nan=True)
    assert [bool(each["skipped"]) for each in numbers[1]] == [False, True, True, True, bool(amp), False]
    assert [float(each["grad_norm"]) for each in numbers[1][::4]] == [2, torch.inf]


@pytest.mark.parametrize("zero", range(4))
def test_a_step_reads_none_of_its_own_results(zero):
    def run():
        optimizer = fmpt.optim.adamw(fmpt.schedules.cosine(0.1, 9))
        step = fmpt.build_step(models.mse, amp="fp16", zero=zero, accum=2, clip=1.0, optimizer=optimizer, donate=True)
        state, _ = step(step.init(noisy()), models.points()[0])
        with scalars_as_on_a_gpu(), Reads() as reads:
            _, metrics = step(state, models.points()[0])
            assert reads.waits == 0
            float(metrics.grad_norm)
        assert reads.waits == 1

    on(2, run)


@pytest.mark.parametrize(
    "settings", [{"zero": 3, "remat": True, "amp": "bf16", "donate": True}, {"zero": 2, "accum": 2}]
)
def test_no_tensor_outlives_its_step_even_without_the_garbage_collector(settings):
    def run():
        step, (batch,) = fmpt.build_step(models.mse, **settings), models.points(1)
        state, counts = step.init(models.mlp(nn.Linear(16, 16))), []
        gc.disable()
        try:
            for at in range(50):
                state, _ = step(state, batch)
                if at in (5, 49):
                    counts.append(sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects()))
        finally:
            gc.enable()
        assert counts[1] <= counts[0] and world() == 2

    on(2, run)


def test_profiler_sees_the_phases():
    step = fmpt.build_step(models.mse)
    with torch.profiler.profile() as profile:
        step(step.init(models.mlp()), models.points()[0])
    phases = {f"fmpt.{phase}" for phase in ("agree", "forward", "backward", "reduce", "norm", "update")}
    assert phases <= {event.name for event in profile.events()}
