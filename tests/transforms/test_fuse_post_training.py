"""What post-training takes from logits, beside plain PyTorch: entropies, divergences, top classes and masked scores."""

import math
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fmpt
from fmpt.step.transform import notes_of
from fmpt.transforms.fuse import chunks, expression
from tests import models
from tests.oracle import TOLERANCE
from tests.programs import thinned
from tests.ranks import on
from tests.transforms.test_fuse import BATCH, WORDS, Largest, Words, law, log_probabilities, on_words, shifted


def masked_mean(values, labels):
    return (values * (labels != -100)).sum() / (labels != -100).sum()


def by_trl(logits, labels):
    from trl.trainer.utils import entropy_from_logits, selective_log_softmax  # the pass on CUDA does without TRL

    log_probs = selective_log_softmax(logits, labels.clamp(min=0), temperature=0.7, row_mask=labels != -100)
    return -log_probs.mean() - entropy_from_logits(logits, chunk_size=16).mean()


def several(labels):
    return torch.stack([labels.clamp(min=0), labels.abs() % 7, labels.abs() % 5], -1)


def clipped_ratio(logits, labels):
    """At masked positions `old` is so low that a log-probability of 0 would give an infinite ratio."""
    old = torch.where(labels != -100, -4.0, -89.5)
    ratio = (log_probabilities(logits.float(), labels) - old).exp()
    return -masked_mean(torch.minimum(ratio, ratio.clamp(0.8, 1.2)), labels)


def with_accuracy(logits, labels):
    loss = shifted(logits, labels)
    return loss * (1 + masked_mean(logits.argmax(-1) == logits.max(-1).indices, labels))


def under_two_masks(logits, labels):
    log_probs = log_probabilities(logits, labels)
    return -log_probs[labels > 20].sum() / 30 - torch.where(labels < 30, log_probs, 0).mean() - log_probs[:, 2:].mean()


def entropy_by_normaliser(logits, labels):
    return masked_mean(logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1), labels)


def moved_expression(logits, labels):
    log_probs = logits.log_softmax(-1)
    return (log_probs.exp() * log_probs)[:, 1:].flatten(0, 1)[labels[:, 1:].flatten() != -100].sum(1).mean()


def scaled_by_position(logits, labels):
    scale = 1 + logits.amax(-1, keepdim=True).sigmoid()
    return -masked_mean(log_probabilities(logits * scale, labels), labels)


ONE_HEAD = {
    "entropy": lambda logits, labels: -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean(),
    "entropy by the normaliser": entropy_by_normaliser,
    "Categorical": lambda logits, labels: torch.distributions.Categorical(logits=logits.float()).entropy().mean(),
    "entropy beside a loss": lambda logits, labels: shifted(logits, labels) + entropy_by_normaliser(logits, labels),
    "several classes": lambda logits, labels: -logits.log_softmax(-1).gather(-1, several(labels)).mean(),
    "accuracy": with_accuracy,
    "clipped ratio": clipped_ratio,
    "two masks": under_two_masks,
    "moved": moved_expression,
    "detached": lambda logits, labels: ((logits * 2).detach().softmax(-1) * -logits.log_softmax(-1)).sum(-1).mean(),
}
BY_ORDER = {  # in which rounding to 16 bits would choose other classes
    "max": lambda logits, labels: logits.softmax(-1).max(dim=-1).values.mean(),
    "topk": lambda logits, labels: -masked_mean(logits.log_softmax(-1).topk(3)[0].sum(-1), labels),
    "scaled by position": scaled_by_position,
    "trl": by_trl,
}
LAYOUTS = [(1, {}), (1, {"amp": "bf16"}), (2, {"tp": 2}), (2, {"zero": 3, "amp": "fp16", "accum": 2})]


@pytest.mark.any_device
@pytest.mark.parametrize(("ranks", "settings"), LAYOUTS)
def test_what_is_taken_from_one_head(ranks, settings):
    def run():
        losses = ONE_HEAD if "amp" in settings or torch.cuda.is_available() else ONE_HEAD | BY_ORDER
        every = 5 if torch.cuda.is_available() else 1
        with mock.patch.dict(expression._AT_ONCE, cpu=WORDS * 7):
            for name in thinned(losses, every, ranks + len(settings)):
                try:
                    law(lambda: Words("scaled"), on_words(losses[name]), **settings)
                except Exception as error:
                    error.add_note(name)
                    raise

    on(ranks, run)


def jensen_shannon(student, teacher, labels, beta=0.3):
    student, teacher = F.log_softmax(student / 2, dim=-1), F.log_softmax(teacher / 2, dim=-1)
    mixture = torch.logsumexp(torch.stack([student + math.log(1 - beta), teacher + math.log(beta)]), dim=0)
    of_teacher = F.kl_div(mixture, teacher, reduction="none", log_target=True)
    of_student = F.kl_div(mixture, student, reduction="none", log_target=True)
    return (beta * of_teacher + (1 - beta) * of_student)[labels != -100].sum() / 10


def by_probabilities(student, teacher, labels):
    p, q = student.softmax(-1), teacher.softmax(-1)
    middle = (0.5 * (p + q)).log()
    return masked_mean((p * (p.log() - middle) + q * (q.log() - middle)).sum(-1), labels)


TWO_HEADS = {
    "kl_div": lambda s, t, labels: F.kl_div((s / 2).log_softmax(-1), (t / 2).softmax(-1), reduction="batchmean"),
    "log_target": lambda s, t, labels: (
        nn.KLDivLoss(reduction="sum", log_target=True)(s[:, :-1].log_softmax(2), t[:, :-1].log_softmax(2)) / 9
    ),
    "reverse": lambda s, t, labels: masked_mean(
        (s.softmax(-1) * (s.log_softmax(-1) - t.log_softmax(-1))).sum(-1), labels
    ),
    "beside a loss": lambda s, t, labels: (
        shifted(s, labels) + F.cross_entropy(s.flatten(0, 1), t.flatten(0, 1).softmax(1))
    ),
    "jensen-shannon": jensen_shannon,
    "by probabilities": by_probabilities,
    "the teacher's best": lambda s, t, labels: (
        -masked_mean(s.log_softmax(-1).gather(-1, t.topk(WORDS - 1).indices).mean(-1), labels)
    ),
}


@pytest.mark.any_device
@pytest.mark.parametrize(("ranks", "settings"), LAYOUTS)
def test_divergences_from_another_states_logits(ranks, settings):
    def compare(name):
        def loss_fn(model, batch, teacher):
            return TWO_HEADS[name](model(batch["input_ids"]), teacher(batch["input_ids"]), batch["labels"])

        torch.manual_seed(0)
        model, teacher, fuse = Words("soft-capped"), Words("tied").requires_grad_(False), fmpt.fuse()
        amp = fmpt.amp("fp16", init_scale=2**10) if settings.get("amp") == "fp16" else settings.get("amp")
        step = fmpt.build_step(loss_fn, fuse, **settings | {"amp": amp})
        with mock.patch.object(chunks, "_FEWEST_ROWS", 16):
            state = step.init(model)
            got = step.gradients(state, step.shard(BATCH), step.init(teacher))
        want = loss_fn(model, BATCH, teacher)
        want.backward()
        norm = nn.utils.get_total_norm([weight.grad for weight in model.parameters() if weight.grad is not None])
        tolerance = TOLERANCE[settings.get("amp")]
        assert float(got.loss) == pytest.approx(want.item(), rel=tolerance), name
        assert float(got.norm) == pytest.approx(norm.item(), rel=tolerance), name
        if ranks == 1:
            assert (got.values["head.weight"].cpu() - model.head.weight.grad).norm() < tolerance * norm, name
        assert not notes_of([fuse]), name

    def run():
        for name in thinned(TWO_HEADS, 3 if torch.cuda.is_available() else 1, ranks + len(settings)):
            compare(name)

    on(ranks, run)


def test_two_passes_of_one_model_both_learn():
    def loss_fn(model, batch):
        first, second = model(batch["input_ids"]), model(batch["input_ids"].flip(1))
        labels = batch["labels"]
        return jensen_shannon(first, second, labels) + jensen_shannon(first[:, 1:], first[:, :-1], labels[:, 1:])

    law(Words, loss_fn)


class Products(Largest):
    """Also counts the rows that are multiplied with a matrix of so many classes."""

    rows = 0

    def __init__(self, classes):
        super().__init__()
        self.classes = classes

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            (left, inner), (_, right) = args[-2].shape, args[-1].shape
            if self.classes in (left, inner, right):
                self.rows += left * inner * right // self.classes // 16
        return super().__torch_dispatch__(op, types, args, kwargs)


def wide(classes=4096):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, classes))


def long_batch():
    ids = torch.arange(2048).view(16, 128) % 64
    return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(128) < 112, -100)}


def row_by_row(logits, labels):
    picked = logits.gather(-1, labels.clamp(min=0)[..., None]).squeeze(-1)
    return -masked_mean(picked - torch.stack([row.logsumexp(-1) for row in logits]), labels)


@pytest.mark.real_buckets
@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, labels: -masked_mean(log_probabilities(logits, labels), labels),
        clipped_ratio,
        row_by_row,
        lambda logits, labels: clipped_ratio(logits, labels) + entropy_by_normaliser(logits, labels),
    ],
)
def test_a_loss_that_is_masked_afterwards_costs_three_products_of_its_own_rows(loss):
    step = fmpt.build_step(on_words(loss))
    state = step.init(wide())
    with Products(4096) as seen:
        step.gradients(state, long_batch())
    assert seen.rows == 3 * 16 * 16
    assert seen.most <= 16 * 16 * 4096


@pytest.mark.parametrize(("ranks", "settings"), [(1, {}), (2, {"zero": 3}), (2, {"tp": 2})])
def test_apply_and_predict(ranks, settings):
    def outputs(model, batch):
        logits = model(batch["input_ids"])
        entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
        return {"best": logits.argmax(-1), "top": logits.topk(2).values, "entropy": entropy}

    def run():
        model, batch = wide(), long_batch()
        state = fmpt.build_step(on_words(shifted), **settings).init(model)
        with Largest() as seen:
            got = fmpt.apply(state, outputs, batch)
        assert seen.most <= 2048 * 4096 // 4
        with torch.no_grad():
            want = outputs(model, batch)
            torch.testing.assert_close(got, want)
            torch.testing.assert_close(fmpt.predict(state, outputs, [batch]), want)
            (logits,) = fmpt.apply(state, lambda model: [model(batch["input_ids"])[:2]])
            assert {type(each) for each in (logits, *got.values())} == {torch.Tensor}
            torch.testing.assert_close(logits, model(batch["input_ids"])[:2])

    on(ranks, run)


def test_a_loop_over_batches_does_not_keep_their_hidden_states():
    def outputs(model, ids):
        found = [model(ids + at)[:, 1:].argmax(-1).flatten() for at in range(7)]
        assert [type(each) is torch.Tensor for each in found] == [True] * 3 + [False] * 4
        return found

    model, ids = wide(), long_batch()["input_ids"] // 2
    got = fmpt.apply(fmpt.build_step(on_words(shifted)).init(model), outputs, ids)
    torch.testing.assert_close(got, [model(ids + at)[:, 1:].argmax(-1).flatten() for at in range(7)])


@pytest.mark.real_buckets
@pytest.mark.parametrize(("fuse", "products"), [(None, 3), (True, 4)])
@pytest.mark.parametrize("with_accuracy", [False, True])
def test_by_default_logits_that_are_dear_to_make_are_made_once(fuse, products, with_accuracy):
    def loss_fn(model, x):
        logits, labels = model(x), torch.arange(len(x))
        if with_accuracy:
            return F.cross_entropy(logits, labels), (logits.argmax(-1) == labels).float().mean()
        return logits.logsumexp(-1).mean()

    step = fmpt.build_step(loss_fn, fuse=fuse)
    state = step.init(nn.Linear(128, 4096))
    with Products(4096) as seen:
        step.gradients(state, torch.ones(2048, 128, requires_grad=True))
    assert seen.rows == products * 2048 * 128 // 16


@pytest.mark.parametrize("fuse", [None, True])
def test_generation_defers_nothing(fuse):
    torch.manual_seed(0)
    model, ids = models.llama(vocab_size=4096).eval(), BATCH["input_ids"][:, :4]
    options = {"max_new_tokens": 3, "do_sample": False, "attention_mask": torch.ones_like(ids)}
    state = fmpt.build_step(models.own_loss, fuse=fuse).init(model)
    with mock.patch("fmpt.transforms.fuse.deferred.Forward.add") as deferred:
        got = fmpt.apply(state, lambda model: model.generate(ids, **options))
    assert torch.equal(got, model.generate(ids, **options)) and not deferred.called


def test_a_pipeline_takes_them_from_its_last_stage():
    def make():
        blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)))
        return nn.Sequential(nn.Embedding(WORDS, 8), blocks, nn.Linear(8, WORDS))

    def run():
        loss_fn, fuse = on_words(ONE_HEAD["entropy beside a loss"]), fmpt.fuse()
        with warnings.catch_warnings(action="error"):
            assert fmpt.check(fmpt.build_step(loss_fn, fuse, pp=2, accum=2), make(), BATCH).ok
        assert not notes_of([fuse])

    on(2, run)
