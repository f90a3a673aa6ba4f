"""`remat(offload=True)`: the same bits, in less of the device's memory, however late the copies run."""

import contextlib
import functools
import weakref
from collections import deque

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fmpt
from fmpt._compat import raw_alias
from fmpt.transforms.remat import host
from tests import cuda, models
from tests.oracle import obeys_law, same_bits
from tests.ranks import on

OFFLOADING = fmpt.remat(offload=True)
ROWS, WIDTH, BLOCKS = 2048, 8, 12
ONE_INPUT = ROWS * WIDTH * 4


class Residual(nn.Linear):
    def forward(self, x, table, *, context):
        return x + (super().forward(x) * table + context[0]).tanh()


class Deep(nn.Module):
    """All blocks share a table and a context that learns. Their input is dense, but not contiguous."""

    def __init__(self, blocks=BLOCKS):
        super().__init__()
        self.first, self.last = nn.Linear(6, WIDTH), nn.Linear(WIDTH, 3)
        self.blocks = nn.ModuleList(Residual(WIDTH, WIDTH) for _ in range(blocks))

    def forward(self, x):
        x = self.first(x).T.contiguous().T
        table, context = x.detach().cos(), x.sin()
        for block in self.blocks:
            x = block(x, table, context=(context,))
        return self.last(x)


def stepped(model, loss_fn, batches, **settings):
    step = fmpt.build_step(loss_fn, **settings)
    state = step.init(model, seed=0)
    for batch in batches:
        state, _ = step(state, step.shard(batch))
    return state


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(1, {"unpad": True}), (2, {"zero": 3, "amp": "bf16", "accum": 2}), (2, {"pp": 2, "accum": 3}), (2, {"tp": 2})],
    ids=str,
)
@pytest.mark.sweep(every=2)
def test_changes_no_bit(ranks, settings):
    def run():
        torch.manual_seed(0)
        model, batches = models.gpt2(0.2, n_layer=4, use_cache=False), models.text(2)
        got, want = (stepped(model, models.own_loss, batches, remat=each, **settings) for each in (OFFLOADING, True))
        assert same_bits(got, want) and got.step == 2

    on(ranks, run)


@pytest.mark.gpu
def test_a_gradient_penalty_and_two_forwards():
    def loss_fn(model, batch):
        x = batch["x"].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return models.mse(model, batch) + slope.square().mean() / 100

    obeys_law(Deep, loss_fn, models.points(2), remat=OFFLOADING, lr=0.001)


@pytest.mark.gpu(simulated=True)
def test_the_device_holds_few_inputs_and_the_host_one_for_each_block():
    counters, batch = cuda.simulated.counters, {key: leaf.cuda() for key, leaf in models.points(1, ROWS)[0].items()}

    def measured(remat, blocks=BLOCKS):
        pinned = []

        def loss_fn(model, batch):
            before = counters.pinned_bytes
            loss = models.mse(model, batch)
            pinned.append(counters.pinned_bytes - before)
            return loss

        step = fmpt.build_step(loss_fn, remat=remat)
        state, _ = step(step.init(Deep(blocks)), batch)
        torch.cuda.reset_peak_memory_stats()
        start, waits, held = counters.bytes, counters.waits, counters.pinned_bytes
        step(state, batch)
        assert counters.pinned_bytes - held < ONE_INPUT
        return counters.peak_bytes - start, pinned[-1], counters.waits - waits

    (peak, pinned, waits), (plain_peak, _, plain_waits) = measured(OFFLOADING), measured(True)
    assert peak < plain_peak - BLOCKS / 2 * ONE_INPUT
    assert peak - measured(OFFLOADING, blocks=4)[0] < ONE_INPUT / 4
    assert pinned == (BLOCKS + 1) * ONE_INPUT  # the context once, and the table never
    assert waits == plain_waits


class LateCopies(TorchDispatchMode):
    """A side stream that makes each copy only when the main stream waits for it. It plays both streams."""

    def __init__(self):
        super().__init__()
        self.queue, self.done, self.is_on_the_side, self.has_waited = deque(), 0, False, False
        self.faults, self.overlaps, self.operators = [], [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not self.is_on_the_side or op is not torch.ops.aten.copy_.default:
            self.operators += op is torch.ops.aten.tanh.default
            return op(*args, **(kwargs or {}))
        target, source = args[:2]
        on_device = target if target.is_cuda else source
        if not self.has_waited:
            self.faults.append("began before the main stream's work")
        self.queue.append(
            (raw_alias(target), raw_alias(source), weakref.ref(on_device.untyped_storage()), self.operators)
        )
        return target

    @contextlib.contextmanager
    def on_the_side(self, stream):
        self.is_on_the_side = True
        yield
        self.is_on_the_side = self.has_waited = False

    def wait_stream(self, main):
        self.has_waited = True

    def record_event(self):
        return self.done + len(self.queue)

    def wait_event(self, event):
        while self.done < event:
            target, source, storage, operators = self.queue.popleft()
            self.done += 1
            if storage() is None:
                self.faults.append("freed in flight")
            else:
                target.copy_(source, non_blocking=True)
                self.overlaps.append(self.operators > operators)


@pytest.mark.gpu(simulated=True)
def test_copies_overlap_blocks_and_may_be_as_late_as_the_streams_allow(monkeypatch):
    model, batches = Deep(), models.points(1)
    want = stepped(model, models.mse, batches, remat=True)
    late = LateCopies()

    def abandoned_and_real(model, batch):
        model(batch["x"])
        return models.mse(model, batch)

    def under_late_copies(inner, context):
        with monkeypatch.context() as patch, late:
            patch.setattr(host, "_PAGE", 128)
            patch.setattr(host, "_side_stream", lambda device: late)
            patch.setattr(torch.cuda, "current_stream", lambda device: late)
            patch.setattr(torch.cuda, "stream", late.on_the_side)
            inner(context)

    step = fmpt.build_step(abandoned_and_real, fmpt.Transform("late", context=under_late_copies), remat=OFFLOADING)
    got, _ = step(step.init(model, seed=0), batches[0])
    assert not late.faults and not late.queue
    assert same_bits(got.master, want.master)
    assert len(late.overlaps) > 3 * 3 * BLOCKS and all(late.overlaps)  # three pages, out twice and back once


@pytest.mark.gpu
def test_an_input_that_is_written_to_is_refused():
    make = functools.partial(nn.Sequential, nn.Linear(6, 3))
    model = make(*(nn.Sequential(nn.SiLU(inplace=True), nn.Linear(3, 3)) for _ in range(2)))
    with pytest.raises(fmpt.ModelError, match="changed in place"):
        stepped(model, models.mse, models.points(1), remat=OFFLOADING)
