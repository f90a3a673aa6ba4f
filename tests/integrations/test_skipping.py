"""The front ends skip padding and shared prefixes with no keyword, and give the stock result."""

import lightning as L
import pytest
import torch

import fmpt
from fmpt.integrations.lightning import FmptStrategy
from fmpt.transforms.unpad.passage import PackedRun
from tests import alike, models
from tests.integrations import test_trainer, test_trl
from tests.integrations.test_trainer import assert_alike, on, outcome  # noqa: F401
from tests.integrations.test_trl import saved  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")


def with_packed_runs(train):
    """Gives what `train` does, and the tokens of each module that ran on a packed row."""
    runs, unpacked = [], PackedRun.fill_caches

    def noting(run, unpack):
        runs.append(run._tokens)
        unpacked(run, unpack)

    with alike.always_pays(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(PackedRun, "fill_caches", noting)
        return train(), runs


@pytest.mark.parametrize(
    ("ranks", "name", "keywords", "changes"),
    [
        (1, "DPO", {}, {"gradient_checkpointing": True}),
        (1, "GRPO", {}, {"adapted": True, "per_device_train_batch_size": 4}),
        (2, "DPO", {"zero": 3}, {"adapted": True}),
        pytest.param(2, "GRPO", {"tp": 2}, {"per_device_train_batch_size": 4}, marks=pytest.mark.long),
        *(pytest.param(1, name, {}, {}, marks=pytest.mark.long) for name in test_trl.NAMES),
    ],
)
def test_trls_trainers(on, saved, tmp_path, ranks, name, keywords, changes):  # noqa: F811
    def run(keywords):
        torch.manual_seed(0)
        return outcome(test_trl.made(name, keywords, saved, tmp_path, **changes))

    def both():
        got, runs = with_packed_runs(lambda: run(keywords))
        assert any(tokens.has_holes for tokens in runs)
        assert any(tokens.shares for tokens in runs) or name not in ("DPO", "GRPO")
        if "tp" not in keywords:
            assert_alike(got, run(None))

    on(ranks, both)


@pytest.mark.parametrize(
    ("model", "changes"),
    [(models.llama, {"neftune_noise_alpha": 5}), (lambda: models.gpt2(0.2), {}), (test_trainer.experts, {})],
)
def test_the_trainer_draws_the_stock_random_numbers(model, changes, tmp_path):
    def run(keywords):
        trainer = test_trainer.made(keywords, tmp_path, model=model, max_steps=3, **changes)
        trainer.compute_metrics = None
        return outcome(trainer)

    got, runs = with_packed_runs(lambda: run({}))
    assert_alike(got, run(None))
    assert any(tokens.has_holes for tokens in runs)


class Module(L.LightningModule):
    def __init__(self, loss_fn):
        super().__init__()
        torch.manual_seed(0)
        self.model, self.loss_fn = models.llama(), loss_fn
        self.norm = torch.nn.BatchNorm1d(32)
        self.register_buffer("total", torch.zeros(()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch):
        return self.loss_fn(self, batch)


def fitted(loss_fn, strategy):
    module = Module(loss_fn)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    batches = torch.utils.data.DataLoader([alike.groups(seed=seed) for seed in range(3)], None)
    L.Trainer(strategy=strategy, accelerator="cpu", devices=1, max_epochs=1, **quiet).fit(module, batches)
    return module.state_dict()


def with_saliency(module, batch):
    outputs = module.model(**batch, output_hidden_states=True)
    (grad,) = torch.autograd.grad(outputs.loss, outputs.hidden_states[0], retain_graph=True)
    return outputs.loss * grad.abs().mean()


def with_predictions(module, batch):
    outputs = module.model(**batch)
    return {"loss": outputs.loss, "predictions": outputs.logits.argmax(-1)}


def with_batch_norm(module, batch):
    outputs = module.model(**batch, output_hidden_states=True)
    module.norm(outputs.hidden_states[-1].detach().mT)
    return outputs.loss


def behind_a_closed_gate(module, batch):
    outputs = module.model(**batch)
    return outputs.loss + (module.norm.bias[0] * outputs.logits).square().mean() + module.norm.bias[0]


def logged(module, batch, metric):
    outputs = module.model(**batch)
    module.total += metric(outputs.logits.detach())
    return outputs.loss


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    ("loss_fn", "has_holes", "shares"),
    [
        (lambda module, batch: module.model(**batch).loss, True, True),
        (lambda module, batch: module.model(**batch).logits.square().mean(), False, True),
        (with_saliency, True, False),
        (with_predictions, False, True),
        (with_batch_norm, False, True),
        (behind_a_closed_gate, False, True),
        (lambda module, batch: logged(module, batch, lambda logits: logits.amax(-1).mean()), False, True),
        (lambda module, batch: logged(module, batch, lambda x: x.amax(-1)[batch["labels"] > 0].mean()), True, True),
    ],
)
def test_lightning(loss_fn, has_holes, shares, fuse):
    got, runs = with_packed_runs(lambda: fitted(loss_fn, FmptStrategy(fuse=fuse)))
    assert_alike(got, fitted(loss_fn, "auto"))
    assert {(tokens.has_holes, tokens.shares) for tokens in runs} == {(has_holes, shares)}


def test_a_script_that_begins_to_read_the_padding_is_stopped_before_its_update():
    model = models.llama()
    attached = fmpt.attach(model, torch.optim.SGD(model.parameters(), 0.1))
    with alike.always_pays():
        attached.backward(lambda batch: model(**batch).loss, alike.groups())
        attached.step()
        with pytest.raises(fmpt.ConfigError, match=r"begun to read the padding.*unpad=False"):
            attached.backward(lambda batch: model(**batch).logits.mean(), alike.groups())
    assert int(attached.state.step) == 1


class Recomputed(torch.autograd.Function):
    """Differentiates in its own backward, as chunked losses do."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(x.tanh(), x, grad)


def test_a_function_that_differentiates_its_own_tensors_leaves_prefixes_shared():
    def loss_fn(module, batch):
        return Recomputed.apply(module.model(**batch).loss / 4)

    got, runs = with_packed_runs(lambda: fitted(loss_fn, FmptStrategy()))
    assert_alike(got, fitted(loss_fn, "auto"))
    assert runs and all(tokens.shares for tokens in runs)
