"""A step that runs out of memory is taken again in less, and gives what it would have given with room."""

import contextlib
import copy
import errno
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fmpt
from fmpt.runtime.exhaustion import is_out_of_memory
from tests import cuda, models
from tests.oracle import distance, obeys_law, plain, same_bits, trained
from tests.ranks import on, rank, world

pytestmark = pytest.mark.filterwarnings("ignore:A batch")


def deep(norm=nn.LayerNorm):
    blocks = [nn.Sequential(nn.Linear(6, 32), norm(32), nn.Tanh(), nn.Linear(32, 6)) for _ in range(3)]
    return nn.Sequential(*blocks, nn.Linear(6, 3))


class Room:
    """A rank's memory, in saved values. A loss that saves more for backward runs out, on the last rank only."""

    def __init__(self, loss_fn, values, error=torch.OutOfMemoryError, in_backward=False):
        self.loss_fn, self.values, self.error, self.in_backward = loss_fn, values, error, in_backward
        self.rows, self.failures, self.activations = [], 0, []

    def __call__(self, model, batch):
        saved = []

        def pack(tensor):
            saved.append(0 if isinstance(tensor, nn.Parameter) or tensor.shape[:1] != rows else tensor.numel())
            return tensor.detach()

        rows = next(iter(batch.values())).shape[:1]
        assert not any(each() is not None for each in self.activations), "a failed attempt has left a tensor behind"
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            loss = self.loss_fn(model, batch)
        self.rows.append(rows[0])
        self.most = sum(saved)
        if sum(saved) > self.values and rank() == world() - 1:
            if self.in_backward:
                loss.register_hook(self.fail)
            else:
                self.activations.append(weakref.ref(loss))
                self.fail()
        return loss

    def fail(self, *unused):
        self.failures += 1
        raise self.error("planted")


def saved_by(make, loss_fn, batch, **settings):
    room = Room(loss_fn, float("inf"))
    step = fmpt.build_step(room, **settings)
    step(step.init(make()), batch)
    return room.most


def too_many_rows(loss_fn, most, error=torch.OutOfMemoryError):
    def limited(model, batch):
        loss = loss_fn(model, batch)
        if len(next(iter(batch.values()))) > most and rank() == world() - 1:
            raise error("planted")
        return loss

    return limited


def test_the_errors_that_mean_a_lack_of_memory():
    with pytest.raises(RuntimeError) as of_the_host:
        torch.empty(2**60, dtype=torch.uint8, device="cpu")
    texts = [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported",
        "Triton Error [CUDA]: out of memory",
    ]
    errors = [of_the_host.value, MemoryError(), OSError(errno.ENOMEM, "full"), *map(RuntimeError, texts)]
    assert all(map(is_out_of_memory, errors))
    others = (
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        ValueError("out of memory"),
        OSError(),
    )
    assert not any(map(is_out_of_memory, others))


@pytest.mark.parametrize(
    ("ranks", "settings", "error"),
    [
        (1, {}, MemoryError),
        (1, {"donate": True, "amp": "fp16", "accum": 2}, torch.OutOfMemoryError),
        (2, {"zero": 0}, lambda text: RuntimeError(f"cuDNN error: CUDNN_STATUS_ALLOC_FAILED {text}")),
        (2, {"zero": 1, "donate": True}, torch.OutOfMemoryError),
        (2, {"zero": 2, "clip": 1.0}, torch.OutOfMemoryError),
        (2, {"zero": 3}, torch.OutOfMemoryError),
        (2, {"tp": 2}, torch.OutOfMemoryError),
        (2, {"cp": 2}, torch.OutOfMemoryError),
        (2, {"pp": 2, "accum": 2}, torch.OutOfMemoryError),
    ],
    ids=lambda value: str(value) if isinstance(value, int | dict) else "",
)
def test_finer_microbatches_obey_the_law_when_one_rank_runs_out(ranks, settings, error):
    def run():
        loss_fn = too_many_rows(models.own_loss, 2, error)
        step, _ = obeys_law(models.llama, loss_fn, models.text(2), whole_loss=models.own_loss, **settings)
        assert "runs out of memory, so such batches run in microbatches" in str(step)

    on(ranks, run)


@pytest.mark.parametrize("in_backward", [False, True])
def test_it_is_said_once_and_remembered_and_small_batches_stay_whole(in_backward):
    large, small = models.points(1, rows=40)[0], models.points(1, rows=12)[0]
    room = Room(models.mse, saved_by(deep, models.mse, small), in_backward=in_backward)
    step = fmpt.build_step(room)
    state = step.init(deep())
    with pytest.warns(UserWarning, match="240 tokens at once runs out of memory.*The result is the same") as said:
        state, _ = step(state, large)
    assert len(said) == 1 and str(said[0].message) in str(step)
    failures = room.failures
    for batch, rows in [(large, [10] * 4), (small, [12]), (large, [10] * 4)]:
        room.rows = []
        with warnings.catch_warnings(action="error"):
            state, _ = step(state, batch)
        assert room.rows == rows and room.failures == failures


def test_dropout_keeps_its_masks_where_recomputation_is_enough():
    def make():
        torch.manual_seed(0)
        return models.gpt2(dropout=0.3)

    batch = models.text(1)[0]
    roomy = fmpt.build_step(models.own_loss)
    want, _ = roomy(roomy.init(make(), seed=0), batch)
    enough = saved_by(make, models.own_loss, batch, remat=True)
    step = fmpt.build_step(Room(models.own_loss, enough))
    with pytest.warns(UserWarning, match=r"run with remat\(\). The result is the same"):
        assert same_bits(step(step.init(make(), seed=0), batch)[0], want)
    step = fmpt.build_step(Room(models.own_loss, enough // 2))
    with pytest.warns(UserWarning, match="microbatches.*draws other random numbers"):
        step(step.init(make(), seed=0), batch)


def paired(model, batch):
    chosen, rejected = model(batch["x"]).sum(1).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def normalised():
    return deep(nn.BatchNorm1d)


@pytest.mark.parametrize(("make", "loss_fn"), [(deep, paired), (normalised, models.mse)])
def test_rows_that_meet_are_recomputed_and_never_cut(make, loss_fn):
    batches = models.points(2, rows=20)
    room = Room(loss_fn, saved_by(make, loss_fn, batches[0], remat=True))
    step, state = obeys_law(make, room, batches, whole_loss=loss_fn)
    assert room.failures == 1 and "run with remat()" in str(step)
    torch.manual_seed(0)
    want, _ = plain(make(), loss_fn, batches, lambda weights: torch.optim.SGD(weights, 0.1, 0.9, weight_decay=0.01))
    for name, buffer in want.named_buffers():
        torch.testing.assert_close(state.buffers[name].cpu(), buffer)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


def test_a_model_that_sets_attributes_is_never_cut():
    step = fmpt.build_step(too_many_rows(models.mse, 8))
    with pytest.raises(torch.OutOfMemoryError, match=r"sets attributes in forward.*pass accum="):
        step(step.init(Counting(6, 3)), models.points(1, rows=16)[0])


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def test_a_loss_with_a_function_is_cut_as_finely_as_it_takes():
    def loss_fn(model, batch):
        return F.mse_loss(Doubled.apply(model(batch["x"])), batch["y"])

    step, _ = obeys_law(deep, too_many_rows(loss_fn, 4), models.points(2, rows=32), whole_loss=loss_fn)
    assert "in microbatches" in str(step)


def test_microbatches_are_cut_further_unless_each_holds_its_count():
    def by_count(model, batch):
        return (model(batch["x"]) - batch["y"]).square().sum() / batch["n"]

    pieces = [models.points(1, rows=rows)[0] for rows in (12, 5)]
    counted = [{**piece, "n": len(piece["x"])} for piece in pieces]
    for loss_fn, batch, how in [(models.mse, pieces, "in microbatches"), (by_count, counted, "with remat")]:
        model = deep()
        room = Room(loss_fn, saved_by(deep, loss_fn, batch[0]) - 1)
        steps = [fmpt.build_step(each, optimizer=fmpt.optim.sgd(0.1)) for each in (room, loss_fn)]
        got, want = (fmpt.state_dict(step(step.init(model), fmpt.Microbatches(batch))[0]) for step in steps)
        assert distance(got, want, model.state_dict()) < 1e-5 and f"run {how}" in str(steps[0])


def test_trial_runs_that_run_out_are_shortened_and_show_nothing_of_the_rows():
    def limited(model, batch):
        if batch["input_ids"].numel() > 24:
            raise torch.OutOfMemoryError("planted")
        return models.own_loss(model, batch)

    obeys_law(models.llama, limited, models.text(2, rows=4, length=24), whole_loss=models.own_loss)

    step = fmpt.build_step(too_many_rows(paired, 1), accum=4)  # single rows would fit, and would be wrong
    with pytest.raises(torch.OutOfMemoryError):
        step(step.init(deep()), models.points(1, rows=4)[0])


@pytest.mark.parametrize("ranks", [1, 2])
def test_when_nothing_helps_the_error_has_a_plan_and_the_state_is_kept(ranks):
    def run():
        limits = {"rows": 0}

        def loss_fn(model, batch):
            if type(batch["x"]) is torch.Tensor:  # and not one of plan's fakes
                return too_many_rows(models.mse, limits["rows"])(model, batch)
            return models.mse(model, batch)

        step, batch = fmpt.build_step(loss_fn, donate=True), models.points(1)[0]
        state = step.init(deep())
        before = copy.deepcopy(state)
        with pytest.raises(
            torch.OutOfMemoryError, match=rf"even with.*remat.*plan chooses {ranks} rank.*planted"
        ) as raised:
            step(state, batch)
        assert isinstance(raised.value, fmpt.RankError) == (rank() < ranks - 1)
        limits["rows"] = 100
        assert same_bits(step(state, batch)[0], fmpt.build_step(models.mse)(before, batch)[0])
        assert "memory" not in str(step)

    on(ranks, run)


def test_a_rank_that_runs_out_outside_the_passes_is_not_left_behind():
    def run():
        def gradients(inner, state, batch):
            if failing and rank():
                raise torch.OutOfMemoryError("planted")
            return inner(state, batch)

        step = fmpt.build_step(models.mse, fmpt.Transform("mine", gradients=gradients))
        state, failing = step.init(deep()), True
        with pytest.raises(RuntimeError, match="planted"):
            step(state, models.points(1)[0])
        failing = False
        step(state, models.points(1)[0])

    on(2, run)


def test_evaluate_and_fit():
    batches, model = models.text(2), models.llama()
    steps = [fmpt.build_step(loss_fn) for loss_fn in (too_many_rows(models.own_loss, 3), models.own_loss)]
    got, want = (step.evaluate(step.init(model), batches[0]) for step in steps)
    assert float(got.loss) == pytest.approx(float(want.loss), rel=1e-5) and "batch to evaluate" in str(steps[0])
    got, want = (fmpt.fit(step, step.init(model), batches, validation=batches, progress=False)[1] for step in steps)
    for name in ("loss", "validation/loss"):
        assert got[name] == pytest.approx(want[name], rel=1e-4)


@pytest.mark.parametrize(("ranks", "zero"), [pytest.param(1, 0, marks=pytest.mark.long), (2, 3)])
def test_predict(ranks, zero):
    def run():
        torch.manual_seed(0)
        model, batches = deep(), models.points(3)
        state = fmpt.build_step(models.mse, zero=zero).init(model)
        got = fmpt.predict(state, too_many_rows(lambda model, batch: {"y": model(batch["x"])}, 3), batches)
        torch.testing.assert_close(got["y"], torch.cat([model(batch["x"]) for batch in batches]))
        with pytest.raises(torch.OutOfMemoryError, match="does not give each row a result of its own"):
            fmpt.predict(state, too_many_rows(lambda model, batch: model(batch["x"]).softmax(0), 3), batches)

    on(ranks, run)


def with_one_long_row():
    """Three batches of 8 rows of up to 24 tokens. The second has one of 240."""
    generator, batches = torch.Generator().manual_seed(1), []
    for longest in (24, 240, 24):
        ids = torch.randint(3, models.VOCABULARY, (8, longest), generator=generator)
        lengths = torch.randint(16, 25, (8, 1), generator=generator)
        lengths[5] = longest
        mask = torch.arange(longest) < lengths
        batches.append({"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)})
    return batches


def peak_of(step, state, batch):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(state, batch)
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu(simulated=True)
@pytest.mark.parametrize(("ranks", "settings"), [(1, {}), (2, {"zero": 3})], ids=str)
def test_one_row_ten_times_as_long_as_the_rest(ranks, settings):
    def run():
        def make():
            torch.manual_seed(0)
            return models.llama(num_hidden_layers=4, max_position_embeddings=256, use_cache=False)

        batches = with_one_long_row()
        step = fmpt.build_step(models.own_loss, optimizer=fmpt.optim.sgd(0.1), donate=True, **settings)
        long_row = {name: leaf[5:6] for name, leaf in batches[1].items()}
        room = int(0.8 * peak_of(step, step.init(make()), long_row))  # so that the row does not fit even by itself
        state = step.init(make())
        with cuda.simulated.free_memory(room) if rank() == world() - 1 else contextlib.nullcontext():
            for batch in batches:
                state, _ = step(state, step.shard(batch))
        assert "in microbatches of 240 tokens or so, with remat()" in str(step)
        want, _ = plain(make(), models.own_loss, batches, lambda weights: torch.optim.SGD(weights, 0.1))
        assert distance(fmpt.state_dict(state), trained(want), make().state_dict()) < 1e-4

    on(ranks, run)
