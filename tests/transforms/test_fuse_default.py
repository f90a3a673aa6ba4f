"""`fuse=None`: on where the logits are large, and never in the way of what plain PyTorch allows."""

import copy
import gc
import io
import pickle
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils.checkpoint import checkpoint

import fmpt
from fmpt.transforms.fuse import heads
from fmpt.transforms.fuse.deferred import Deferred
from tests import models
from tests.oracle import obeys_law, same_bits
from tests.ranks import on
from tests.transforms.test_fuse import BATCH, OwnSoftmax, Words, log_probabilities, on_words, shifted
from tests.transforms.test_fuse_post_training import Products, long_batch, masked_mean, wide
from tests.whole.test_whole_batch import CASES, blocks_run

pytestmark = pytest.mark.filterwarnings("error")
IN_CHUNKS = "made in chunks"


def at_any_size():
    return mock.patch.multiple(heads, FEWEST_CLASSES=2, _FEWEST_ROWS=1, _FEWEST_LOGITS={"cpu": 1, "cuda": 1})


def text_of(report):
    return " ".join(repr(report).split())


def plain_loss(model, batch):
    return F.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten())


def test_sizes_alone_decide_and_the_step_says_so():
    batch = long_batch()
    few = {key: value[:1, -16:] for key, value in batch.items()}
    step = fmpt.build_step(plain_loss)
    state = step.init(wide())
    first = step.gradients(state, batch).values
    assert IN_CHUNKS in text_of(step)
    step.gradients(state, few)
    assert "too few logits" in text_of(step)
    assert same_bits(first, step.gradients(state, batch).values)
    step.gradients(step.init(wide(classes=100)), batch)
    assert "no output layer of 4,096 classes" in text_of(step)
    assert "fuse" not in repr(fmpt.build_step(plain_loss, fuse=False))
    assert IN_CHUNKS in text_of(fmpt.plan(wide(), batch=batch, loss_fn=plain_loss))
    assert fmpt.check(step, wide(), batch).ok and fmpt.diagnose(step, state, batch).ok


@pytest.mark.parametrize("classes", [100, 4096])
def test_only_a_wide_head_meets_a_mode_or_a_wrapper(classes):
    def loss_fn(model, batch):
        assert not _get_current_function_mode_stack()
        assert ["forward" in vars(layer) for layer in model] == [False, classes == 4096]
        return plain_loss(model, batch)

    step = fmpt.build_step(loss_fn)
    assert step.gradients(step.init(wide(classes)), long_batch()).finite


def test_counts_are_still_found_without_running_the_model():
    with at_any_size():
        assert blocks_run(CASES["two counts, one call"][1], 2, accum=3) == 9


def test_a_head_that_is_only_a_product_with_the_embedding():
    def loss_fn(model, batch):
        logits = model(batch["input_ids"]) @ model.weight.T / 99
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())

    batch = {key: value[:1] for key, value in long_batch().items()}
    with mock.patch.dict(heads._FEWEST_LOGITS, cpu=1):
        step, _ = obeys_law(lambda: nn.Embedding(4096, 512), loss_fn, [batch])
    assert IN_CHUNKS in text_of(step)


@pytest.mark.real_buckets
@pytest.mark.parametrize(
    "reader",
    [
        lambda loss, logits: loss + logits.cumsum(-1).mean(),
        lambda loss, logits: loss / 2 + logits.square().mean(),
        lambda loss, logits: (loss.mean(), logits),
    ],
)
def test_a_loss_that_reads_them_whole_takes_no_more_products_than_without(reader):
    def loss_fn(model, batch):
        logits = model(batch["input_ids"])
        found = reader(F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()), logits)
        if isinstance(found, tuple):
            return found[0], {"first": found[1].numpy(force=True).flat[0].item()}
        return found

    step = fmpt.build_step(loss_fn)
    state = step.init(wide())
    with at_any_size(), Products(4096) as seen:
        step.gradients(state, {key: value[:4] for key, value in long_batch().items()})
    assert seen.rows == 3 * 512 and "made whole" in text_of(step)


def taken(logits, labels):
    loss = shifted(logits, labels)
    assert loss.item() > 0
    return loss


def hook_after_the_loss(logits, labels):
    loss = taken(logits, labels)
    logits.register_hook(lambda grad: grad.flip(1))
    return loss


def hook_after_the_loss_and_a_reader(logits, labels):
    loss = taken(logits, labels) + logits.cumsum(-1).mean()
    logits.register_hook(lambda grad: grad.flip(1))
    return loss + logits.cumsum(1).mean()


def retained_after_the_loss(logits, labels):
    loss = taken(logits, labels)
    logits.retain_grad()
    assert logits.grad is None
    loss.backward(inputs=[logits], retain_graph=True)
    return loss * logits.grad.abs().sum()


def gradient_after_the_loss(logits, labels):
    loss = taken(logits, labels)
    (slope,) = torch.autograd.grad(loss, logits, create_graph=True)
    return loss + slope.square().sum() * 50


def hook_on_masked_scores(logits, labels):
    scores = log_probabilities(logits, labels)
    loss = -masked_mean(scores, labels)
    scores.register_hook(lambda grad: grad.flip(0))
    return loss


def changed_operands(logits, labels):
    prior, labels = torch.linspace(0, 3, logits.shape[-1]), labels.clone()
    logits = logits + prior
    loss = shifted(logits, labels)
    prior.zero_()
    labels.zero_()
    return loss + logits.softmax(-1).square().sum(-1).mean().detach()


def changed_scores(logits, labels):
    scores = log_probabilities(logits, labels)
    view, doubled = scores[:, 1:], scores * 2
    scores[labels == -100] = 0
    scores *= 3
    return -view.mean() - doubled.mean() - (view * 2).mean()


def saved_and_loaded(logits, labels):
    loss, file = shifted(logits, labels), io.BytesIO()
    torch.save(pickle.loads(pickle.dumps(copy.deepcopy(logits.detach()))), file)
    file.seek(0)
    return loss * torch.load(file).std() * float(logits.detach().numpy().max()) * torch.tensor([loss.detach()])[0]


def scripted(logits, labels):
    with warnings.catch_warnings(action="ignore"):
        function = torch.jit.CompilationUnit("def f(x, y):\n  return x.sigmoid().mean() + y.square().mean()\n").f
        return function(logits, log_probabilities(logits, labels))


PLAIN_PYTORCH_ALLOWS = [
    *(hook_after_the_loss, hook_after_the_loss_and_a_reader, retained_after_the_loss, gradient_after_the_loss),
    *(hook_on_masked_scores, changed_operands, changed_scores, saved_and_loaded, scripted),
    lambda logits, labels: OwnSoftmax.apply(logits).mean() + OwnSoftmax.apply(logits.topk(3).values).mean(),
    lambda logits, labels: checkpoint(torch.exp, log_probabilities(logits, labels), use_reentrant=True).mean(),
    lambda logits, labels: checkpoint(torch.exp, log_probabilities(logits, labels), use_reentrant=False).mean(),
    lambda logits, labels: torch.vmap(lambda row: row.logsumexp(-1))(logits).mean(),
    lambda logits, labels: sum(score for score in log_probabilities(logits, labels).flatten()[:70]) / -70,
    lambda logits, labels: shifted(logits, labels) + log_probabilities(logits, labels)[labels > 999].sum(),
    lambda logits, labels: shifted(logits, labels) + logits[labels > 999].softmax(-1).square().sum(),
]


@pytest.mark.parametrize("loss", PLAIN_PYTORCH_ALLOWS)
def test_what_plain_pytorch_allows_neither_raises_nor_warns(loss):
    with at_any_size():
        step, _ = obeys_law(lambda: Words("soft-capped"), on_words(loss), [BATCH], decay=0)
    assert "not in use" not in text_of(step)


def test_inputs_and_weights_that_change_before_the_logits_are_read():
    def outputs(model, ids):
        hidden = model.embed(ids)
        logits = model.head(hidden)
        hidden.zero_()
        model.head.weight.mul_(2)
        model.head.bias.zero_()
        return logits.amax(-1), model(ids).amax(-1)

    model = Words()
    with at_any_size(), torch.no_grad():
        got = fmpt.apply(fmpt.build_step(on_words(shifted)).init(model), outputs, BATCH["input_ids"])
        torch.testing.assert_close(got, outputs(model, BATCH["input_ids"]))


def test_logits_that_outlive_the_call_are_plain_tensors():
    kept = []

    def loss_fn(model, batch):
        logits = model(batch["input_ids"])
        kept.extend([logits, logits.argmax(-1)])
        return shifted(logits, batch["labels"])

    model, step = Words(), fmpt.build_step(loss_fn, donate=True)
    with at_any_size():
        step(step.init(model), BATCH)
    assert [type(each) for each in kept] == [torch.Tensor] * 2
    torch.testing.assert_close(kept, [model(BATCH["input_ids"]), model(BATCH["input_ids"]).argmax(-1)])


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_step_under_the_profiler():
    with torch.profiler.profile(record_shapes=True), at_any_size():
        obeys_law(Words, on_words(shifted), [BATCH], decay=0)


def test_nothing_deferred_waits_for_the_garbage_collector():
    step = fmpt.build_step(on_words(lambda *args: shifted(*args) + masked_mean(log_probabilities(*args), args[1])))
    with at_any_size():
        state, _ = step(step.init(Words()), BATCH)
        gc.collect()
        gc.disable()
        try:
            step(state, BATCH)
            kinds = {type(each) for each in gc.get_objects()}
        finally:
            gc.enable()
    left = {kind.__name__ for kind in kinds if str(kind.__module__).startswith("fmpt.transforms.fuse.")}
    assert left == {"Heads"} and Deferred not in kinds


def test_collectives_take_logits_and_scores():
    def loss_fn(model, batch):
        logits = model(batch["input_ids"])
        best = logits.detach().amax(-1)
        want = best.clone()
        torch.distributed.all_reduce(best)
        assert (best > want).all()
        scores = fmpt.gather(log_probabilities(logits, batch["labels"]))
        return fmpt.gather(logits).square().mean() - scores.mean()

    def whole(model, batch):
        logits = model(batch["input_ids"])
        return logits.square().mean() - log_probabilities(logits, batch["labels"]).mean()

    def run():
        with at_any_size():
            obeys_law(Words, loss_fn, [BATCH], whole_loss=whole, decay=0)

    on(2, run)


def test_labels_out_of_range_fail_even_where_they_are_masked():
    def loss_fn(model, batch):
        labels = batch["labels"]
        return masked_mean(model(batch["input_ids"]).log_softmax(-1).gather(-1, labels[..., None])[..., 0], labels)

    step = fmpt.build_step(loss_fn)
    with pytest.raises(fmpt.LossError, match="label -100 is out of bounds for 4096 classes"):
        step(step.init(wide()), long_batch())


class Constrained(Words):
    def forward(self, ids):
        with torch.no_grad():
            self.body.weight.clamp_(-0.2, 0.2)
        return super().forward(ids)


@pytest.mark.parametrize(("ranks", "settings", "kind"), [(1, {}, Constrained), (2, {"zero": 3}, Words)])
def test_a_script_that_writes_in_forward_and_reads_its_logits_after_the_update(ranks, settings, kind):
    def script(model, optimizer, batch):
        logits = model(batch["input_ids"])
        loss, best = shifted(logits, batch["labels"]), logits.amax(-1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return logits.detach().sum(1), best.detach(), model(batch["input_ids"]).detach().amax(-1)

    def run():
        torch.manual_seed(0)
        model = kind()
        model.temperature.requires_grad_(False)  # this head does not use it
        plain = copy.deepcopy(model)
        optimizer, own = (torch.optim.SGD(each.parameters(), lr=1.0) for each in (model, plain))
        attached = fmpt.attach(model, optimizer, **settings)
        for _ in range(3):
            with at_any_size():
                got = attached.run(lambda batch: script(model, optimizer, batch), BATCH)
            torch.testing.assert_close(got, script(plain, own, BATCH), atol=1e-4, rtol=1e-4)
        assert "made whole" in text_of(attached.holder.step)
        attached.detach()

    on(ranks, run)


@pytest.mark.long
@pytest.mark.parametrize("with_the_model", [False, True])
def test_a_loss_that_the_user_compiles_stays_one_graph(with_the_model):
    warnings.filterwarnings("ignore", category=DeprecationWarning)  # both are the compiler's own
    warnings.filterwarnings("ignore", "The .grad attribute")
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def loss(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    compiled = torch.compile(plain_loss if with_the_model else loss, backend=backend, fullgraph=True)
    obeys_law(wide, compiled if with_the_model else on_words(compiled), [long_batch()] * 3, whole_loss=plain_loss)
    assert len(graphs) == 1


def test_a_step_with_the_default_can_be_pickled():
    step = pickle.loads(pickle.dumps(fmpt.build_step(models.own_loss)))
    with at_any_size():
        step(step.init(models.gpt2()), BATCH)
    assert IN_CHUNKS in text_of(step)
