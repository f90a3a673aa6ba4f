"""`fuse` beside plain PyTorch, for each kind of head and of loss."""

import math
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from transformers.trainer_pt_utils import LabelSmoother

import fmpt
from fmpt.step.transform import notes_of
from fmpt.transforms.amp import cpu
from fmpt.transforms.fuse import chunks
from tests import models
from tests.oracle import leaves, obeys_law
from tests.programs import thinned
from tests.ranks import on

WORDS = models.VOCABULARY
CLASS_WEIGHTS = torch.linspace(0.5, 2, WORDS)
BATCH = models.text(1, rows=6)[0]


class Words(nn.Module):
    def __init__(self, head="plain"):
        super().__init__()
        self.kind, self.embed, self.body = head, nn.Embedding(WORDS, 12), nn.Linear(12, 12)
        self.head, self.temperature = nn.Linear(12, WORDS, bias=head != "tied"), nn.Parameter(torch.tensor(0.7))
        self.register_buffer("prior", torch.linspace(-1, 1, WORDS)[None])
        if head == "tied":
            self.head.weight = self.embed.weight
        self.head.requires_grad_(head != "frozen")

    def forward(self, ids):
        return (HEADS | IN_FP32)[self.kind](self, self.body(self.embed(ids)).tanh())


def in_place(model, h):
    logits = model.head(h).float()
    logits /= 3
    logits.tanh_()
    return logits * 5


HEADS = {
    **dict.fromkeys(["plain", "tied", "frozen"], lambda model, h: model.head(h)),
    "functional": lambda model, h: h @ model.embed.weight.T / 3,
    "normalised": lambda model, h: F.linear(h, F.normalize(model.head.weight), bias=model.head.bias),
    "scaled": lambda model, h: 2 * (model.head(h) * 0.3 + model.prior),
    "learned scale": lambda model, h: model.head(h) / model.temperature,
    "soft-capped": lambda model, h: torch.tanh(model.head(h) / 0.5) * 3,
    "in place": in_place,
    "two terms": lambda model, h: model.head(h) + 0.5 * F.linear(h.flip(-1), model.embed.weight),
}


def cancelling(model, h):
    large = F.linear(h.detach() * 300, model.embed.weight.detach()).float()
    return large + model.head(h).float() + -large


IN_FP32 = {
    "offset": lambda model, h: model.head(h).float() + (model.prior + 3000),
    "offset that promotes": lambda model, h: (model.head(h) + (model.embed.weight[:, 0].float() - 3000)) / 2,
    "temperature": lambda model, h: model.head(h).float() / (model.temperature * 1e-6) * 1e-6,
    "terms": cancelling,
    "gate at zero": lambda model, h: (
        model.head(h) + F.linear(h, model.embed.weight).float() * (model.temperature - 0.7)
    ),
}


def shifted(logits, labels, **options):
    return F.cross_entropy(logits[..., :-1, :].contiguous().view(-1, WORDS), labels[:, 1:].reshape(-1), **options)


def log_probabilities(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1)


def row_by_row(logits, labels):
    picked = torch.gather(logits, dim=-1, index=labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    return picked.float() - torch.stack([torch.logsumexp(row, dim=-1) for row in logits])


def preferring(per_token):
    def loss(logits, labels):
        chosen, rejected = (per_token(logits, labels) * (labels != -100)).sum(1).chunk(2)
        return -F.logsigmoid((chosen - rejected) / 20).mean()

    return loss


def options(logits):
    return {"weight": CLASS_WEIGHTS.to(logits.device), "label_smoothing": 0.2}


LOSSES = {
    "shifted": shifted,
    "smoothed": lambda logits, labels: shifted(logits, labels, label_smoothing=0.3),
    "class weights": lambda logits, labels: shifted(logits.float(), labels, **options(logits)),
    "sum": lambda logits, labels: shifted(logits, labels, reduction="sum") / 50,
    "none": lambda logits, labels: (
        shifted(logits, labels, reduction="none", **options(logits))[::2].square().mean() / 9
    ),
    "another ignore_index": lambda logits, labels: shifted(logits, labels.clamp(min=0), ignore_index=0),
    "classes second": lambda logits, labels: nn.CrossEntropyLoss()(logits.transpose(1, 2), labels),
    "masked rows": lambda logits, labels: F.cross_entropy(logits[labels > 20], labels[labels > 20]),
    "nll": lambda logits, labels: F.nll_loss(F.log_softmax(logits, dim=-1).flatten(0, 1), labels.flatten()),
    "twice": lambda logits, labels: shifted(logits, labels) + F.cross_entropy(logits[:, 0], labels[:, 0]),
    "z-loss": lambda logits, labels: shifted(logits, labels) + logits.logsumexp(-1).square().mean() / 20,
    "the Trainer's smoothing": lambda logits, labels: LabelSmoother(0.2)({"logits": logits}, labels, shift_labels=True),
    "only a dtype": lambda logits, labels: (
        shifted(logits[..., :WORDS], labels) + labels.to(logits).mean() * logits.new_zeros(())
    ),
    "dpo": preferring(log_probabilities),
    "dpo row by row": preferring(row_by_row),
}


def law(make, loss_fn, fused=True, batches=(BATCH,), **settings):
    """Chunks are made small, so that there are several."""
    fuse, before = fmpt.fuse(), chunks._FEWEST_ROWS
    chunks._FEWEST_ROWS = 16
    try:
        with warnings.catch_warnings(action="ignore"):
            obeys_law(make, loss_fn, list(batches), fuse=fuse, decay=0, **settings)
    finally:
        chunks._FEWEST_ROWS = before
    assert bool(notes_of([fuse])) != fused, notes_of([fuse])


def on_words(loss):
    return lambda model, batch: loss(model(batch["input_ids"]), batch["labels"])


LAYOUTS = [(1, {}), (1, {"amp": "fp16"}), (1, {"amp": "bf16"}), (2, {"tp": 2}), (4, {"tp": 4, "tp_mode": "2d"})]


@pytest.mark.any_device
@pytest.mark.parametrize(("ranks", "settings"), LAYOUTS)
@pytest.mark.sweep(every=2)
def test_each_head_and_each_loss(ranks, settings):
    def run():
        every = 10 if torch.cuda.is_available() else ranks  # the interpreter takes a second for each
        for head in thinned(HEADS, every, LAYOUTS.index((ranks, settings)) * 2 + 1):
            law(lambda head=head: Words(head), on_words(shifted), **settings)
        for loss in thinned(LOSSES.values(), every, LAYOUTS.index((ranks, settings)) * 2 + 1):
            law(lambda: Words("soft-capped"), on_words(loss), **settings)

    on(ranks, run)


class OwnSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.logsumexp(-1)

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].softmax(-1) * grad[..., None]


def changed_after_a_view(logits, labels):
    view, copy = logits[:, :-1], logits * 2
    logits[..., 5] = -3
    return F.cross_entropy(view.flatten(0, 1), labels[:, 1:].flatten()) + shifted(copy, labels)


def changed_through_a_view(logits, labels):
    logits[:, :3].mul_(2)
    return shifted(logits, labels)


def first_read_without_gradients(logits, labels):
    with torch.no_grad():
        logits.median(-1)
    return shifted(logits, labels)


def with_a_hook(logits, labels):
    logits.register_hook(lambda grad: grad.flip(1))
    return shifted(logits, labels)


READERS = {
    "sort": lambda logits, labels: shifted(logits, labels) + logits.softmax(-1).sort(-1).values[..., -3:].mean(),
    "soft labels": lambda logits, labels: F.cross_entropy(logits[:, 0], torch.ones(6, WORDS).softmax(1)),
    "some classes": lambda logits, labels: F.cross_entropy(logits[:, 0, :40], labels[:, 0] % 40),
    "another axis": lambda logits, labels: -logits.log_softmax(1)[:, 0].mean(),
    "a Function": lambda logits, labels: OwnSoftmax.apply(logits).mean() + shifted(logits.softmax(-1), labels),
    "changed after a view": changed_after_a_view,
    "changed through a view": changed_through_a_view,
    "first read without gradients": first_read_without_gradients,
    "a hook": with_a_hook,
    "a checkpoint": lambda logits, labels: checkpoint(shifted, logits, labels, use_reentrant=False),
}


@pytest.mark.parametrize(("ranks", "settings"), [(1, {}), (2, {"tp": 2})])
@pytest.mark.parametrize("reader", READERS)
def test_any_other_reader_gets_the_real_logits(reader, ranks, settings):
    on(ranks, law, lambda: Words("tied"), on_words(READERS[reader]), fused=False, **settings)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_head_inside_the_models_own_checkpoint(reentrant):
    def loss_fn(model, batch):
        logits = checkpoint(model.head, model.embed(batch["input_ids"]), use_reentrant=reentrant)
        return shifted(logits, batch["labels"])

    law(Words, loss_fn, fused=False)


@pytest.mark.parametrize(("ranks", "settings"), [(1, {}), (2, {"tp": 2})])
@pytest.mark.parametrize("second_derivative", [False, True])
def test_a_gradient_taken_inside_the_loss(second_derivative, ranks, settings):
    def loss_fn(model, batch):
        h = model.embed(batch["input_ids"])
        loss = shifted(model.head(h), batch["labels"], label_smoothing=0.1)
        (slope,) = torch.autograd.grad(3 * loss, h, create_graph=second_derivative, retain_graph=True)
        return loss + (slope * h).square().sum() * 20

    on(ranks, law, lambda: Words("tied"), loss_fn, **settings)


def adapted():
    import peft  # here, since the pass on CUDA does without it

    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    return peft.get_peft_model(models.llama(), settings)


def capped():
    return models.llama("Gemma2", final_logit_softcapping=0.2)


def row_of_layers():
    class Row(nn.Sequential):
        def forward(self, input_ids, labels, **rest):
            return type("Output", (), {"loss": shifted(super().forward(input_ids), labels)})

    return Row(nn.Embedding(WORDS, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, WORDS))


@pytest.mark.parametrize("make", [models.gpt2, adapted, capped, row_of_layers])
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(2, {"zero": 3, "amp": "fp16", "accum": 2, "remat": True}), (4, {"tp": 2, "zero": 3, "unpad": True, "accum": 2})],
)
@pytest.mark.sweep(every=2)
def test_unmodified_models_under_every_layout(make, ranks, settings):
    on(ranks, law, make, models.own_loss, batches=models.text(2), weight=fmpt.count_tokens, **settings)


class Largest(TorchDispatchMode):
    most = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for tensor in leaves(result):
            if type(tensor) is torch.Tensor and tensor.is_floating_point() and not tensor.is_meta:
                self.most = max(self.most, tensor.numel())
        return result


@pytest.mark.real_buckets
@pytest.mark.parametrize("tp", [1, 2])
def test_only_a_chunk_of_this_ranks_classes_at_labelled_positions_exists(tp):
    def run():
        ids, classes = torch.randint(4096, (256, 16)), 4096
        batch = {"input_ids": ids, "labels": ids.masked_fill(torch.arange(16) < 8, -100)}
        step = fmpt.build_step(models.own_loss, fuse=True, tp=tp)
        state = step.init(models.gpt2(vocab_size=classes, n_embd=16, n_layer=1))
        with Largest() as seen:
            step(state, batch)
            step.evaluate(state, batch)
        assert seen.most == ids.numel() // 2 // 4 * classes // tp

    on(tp, run)


def test_the_heads_weight_is_not_cast_to_fp32():
    class Widest(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            assert op is not torch.ops.aten._to_copy.default or result.is_meta or result.shape != (WORDS, 12)
            return result

    step = fmpt.build_step(on_words(shifted), fuse=True, amp="bf16")
    state = step.init(Words())
    with mock.patch.object(cpu, "has_units", lambda dtype: True), Widest():
        assert not step(state, BATCH)[1].skipped


@pytest.mark.any_device
@pytest.mark.parametrize(("ranks", "settings"), [(1, {"amp": "fp16"}), (2, {"amp": "bf16", "tp": 2})])
def test_what_follows_a_cast_to_fp32_is_done_in_fp32(ranks, settings):
    def run():
        for at, name in enumerate(IN_FP32):
            law(lambda name=name: Words(name), on_words(LOSSES["none" if at % 2 else "shifted"]), **settings)

    on(ranks, run)


@pytest.mark.any_device
def test_fp16_keeps_small_gradients_and_shows_an_overflow():
    def loss_fn(model, batch):
        return F.cross_entropy(model(batch["x"]), batch["y"])

    torch.manual_seed(0)
    model, batch = nn.Linear(4, 3000, bias=False), {"x": torch.rand(64, 4), "y": torch.zeros(64, dtype=torch.int64)}
    step = fmpt.build_step(loss_fn, fuse=True, amp=fmpt.amp("fp16", init_scale=2**14))
    state = step.init(model)
    got = step.gradients(state, batch).values["weight"][1:].cpu()
    loss_fn(model, batch).backward()
    torch.testing.assert_close(got, model.weight.grad[1:], rtol=3e-3, atol=0)
    assert step.gradients(state.replace(scaler=state.scaler._replace(scale=2.0**30)), batch).skipped


def test_no_labels_and_bad_labels():
    step = fmpt.build_step(on_words(shifted), fuse=True)
    state = step.init(Words())
    grads = step.gradients(state, {**BATCH, "labels": torch.full_like(BATCH["labels"], -100)})
    assert math.isnan(grads.loss) and grads.norm == 0  # as in plain PyTorch
    with pytest.raises(fmpt.LossError, match=f"label {WORDS} is out of bounds for {WORDS} classes"):
        step(state, {**BATCH, "labels": torch.full_like(BATCH["labels"], WORDS)})


def test_the_reports_say_when_the_logits_were_made_whole():
    def loss_fn(model, batch):
        logits = model(batch["input_ids"])
        return shifted(logits, batch["labels"]), (logits.argsort(-1)[..., -1] == batch["labels"]).float().mean()

    def step():
        return fmpt.build_step(loss_fn, fuse=True)

    words, used = "argsort reads the logits", step()
    with pytest.warns(UserWarning, match=words):
        state, _ = used(used.init(Words()), BATCH)
        reports = [used, fmpt.diagnose(used, state, BATCH), fmpt.check(step(), Words(), BATCH)]
        reports.append(fmpt.plan(Words(), batch=BATCH, loss_fn=loss_fn, fuse=True))
    assert all(words in " ".join(repr(report).split()) for report in reports)
    quiet = fmpt.build_step(on_words(shifted), fuse=True)
    assert fmpt.diagnose(quiet, state, BATCH).ok and "made whole" not in repr(quiet)


def test_plan_counts_chunks_and_the_padding_that_is_cut():
    ids = torch.zeros(64, 32, dtype=torch.int64)
    mask = (torch.arange(32) < 16).expand(64, 32)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~mask, -100)}

    def activations(**keywords):
        with torch.device("meta"):
            model = models.gpt2(vocab_size=8192, n_positions=32)
        return fmpt.plan(model, batch=batch, **keywords).settings[0].activations

    whole_logits = ids.numel() * 8192 * 2
    unfused = activations(fuse=False)
    assert unfused > 3 * whole_logits and whole_logits / 4 < activations(fuse=True) < whole_logits
    assert activations() == activations(fuse=True)
    assert activations(fuse=False, unpad=True) == pytest.approx(unfused / 2, rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("amp", [None, "bf16"])
def test_a_gpu_multiplies_an_aligned_run_of_the_classes_and_the_rest_apart(amp):
    class Strides(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm) and result.is_cuda:
                for matrix in (*args[-2:], result):
                    sizes.update(matrix.shape, matrix.stride())
            return result

    def loss(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten() % 150) + logits.softmax(-1).amax(-1).mean()

    sizes = set()
    with Strides():
        law(lambda: nn.Sequential(nn.Embedding(WORDS, 8), nn.Linear(8, 150)), on_words(loss), amp=amp)
    assert {128, 22, 192} <= sizes and 150 not in sizes
