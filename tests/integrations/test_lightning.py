"""One Lightning script with and without fmpt."""

import logging
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import fmpt
from fmpt.integrations.lightning import FmptStrategy
from tests import models
from tests.experts import mixtures
from tests.oracle import same_bits
from tests.ranks import on, rank, world

X = torch.randn(28, 6, generator=torch.Generator().manual_seed(0))
ROWS = TensorDataset(X, X[:, :3].argmax(1))
pytestmark = pytest.mark.filterwarnings("ignore")


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append({"step": step, **metrics})


class Started(LightningEnvironment):
    """The test's ranks, which have a process group already."""

    creates_processes_externally = True

    def local_rank(self):
        return rank()


def adamw_by_step(module):
    named = dict(module.named_parameters())
    biases = [named.pop(name) for name in list(named) if "bias" in name]
    optimizer = torch.optim.AdamW([{"params": named.values()}, {"params": biases, "weight_decay": 0}], 0.01)
    schedule = lr_scheduler.OneCycleLR(optimizer, [0.02, 0.04], total_steps=20)
    return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def radam_on_a_plateau(module):
    optimizer = torch.optim.RAdam(module.parameters(), 0.05)
    schedule = lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "val_loss"}}


def deepspeeds_by_epoch(module):
    class DeepSpeedCPUAdam(torch.optim.AdamW):
        """With the attributes of DeepSpeed's, whose arithmetic is this."""

        def __init__(self, model_params, lr, adamw_mode=True):
            super().__init__(model_params, lr, weight_decay=0.1)
            self.adam_w_mode = adamw_mode

    optimizer = DeepSpeedCPUAdam(module.parameters(), 0.01)
    return [optimizer], [lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Classifier(pl.LightningModule):
    def __init__(self, optimizers=adamw_by_step, dropout=0.0):
        super().__init__()
        self.optimizers_of, self.dropout, self.net, self.seen = optimizers, dropout, None, []
        self.accuracy, self.f1 = (
            kind("multiclass", num_classes=3) for kind in (torchmetrics.Accuracy, torchmetrics.F1Score)
        )

    def configure_model(self):
        self.net = self.net or models.mlp(nn.Dropout(self.dropout))

    def configure_optimizers(self):
        return self.optimizers_of(self)

    def on_train_epoch_start(self):
        self.smoothing = self.current_epoch / 10

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1], label_smoothing=self.smoothing)
        self.accuracy(logits, batch[1])
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        return {"loss": loss, "number": batch_idx}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append((outputs["number"], float(outputs["loss"])))

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.f1.update(logits, batch[1])
        self.log_dict({"val_loss": F.cross_entropy(logits, batch[1]), "f1": self.f1}, sync_dist=True)
        self.log("rows", float(len(logits)), reduce_fx="sum", sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self.net(batch[0])


def trainer_of(keywords, folder, ranks=None, **options):
    """Without fmpt if `keywords` is None."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    ranks = ranks or world()
    stock = "ddp_find_unused_parameters_true" if ranks > 1 else "auto"
    strategy = stock if keywords is None else FmptStrategy(**keywords)
    quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary"], False)
    usual = {"max_epochs": 3, "accumulate_grad_batches": 3, "gradient_clip_val": 0.3, "log_every_n_steps": 1}
    usual |= {"callbacks": [callbacks.LearningRateMonitor("step", log_momentum=True)], "logger": Rows()}
    usual |= {"strategy": strategy, "plugins": [Started()] if ranks > 1 else []}
    pl.seed_everything(0, verbose=False)
    return pl.Trainer(devices=ranks, default_root_dir=folder, **quiet, **usual | options)


def script(keywords, folder, module=Classifier, resume=None, rows=2, shuffle=True, **options):
    trainer, module = trainer_of(keywords, folder, **options), module()
    held_out = DataLoader(ROWS, 7)
    trainer.fit(module, DataLoader(ROWS, rows, shuffle=shuffle), held_out, ckpt_path=resume)
    found = {"weights": dict(module.state_dict()), "steps": trainer.global_step, "seen": module.seen}
    found["validate"] = trainer.validate(module, held_out, verbose=False)
    found["test"] = trainer.test(module, held_out, verbose=False)
    found["predict"] = trainer.predict(module, held_out)
    return found | {"log": trainer.logger.rows}


def assert_alike(got, want, tolerance=2e-5):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, check_device=False)


@pytest.mark.parametrize(
    ("ranks", "optimizers", "layouts", "options"),
    [
        (1, adamw_by_step, [{}], {}),
        (1, deepspeeds_by_epoch, [{"remat": True}], {"gradient_clip_algorithm": "value", "gradient_clip_val": 0.02}),
        (2, adamw_by_step, [{}, {"zero": 3, "offload": True}], {}),
        (2, radam_on_a_plateau, [{"zero": 2}], {"accumulate_grad_batches": 1}),
    ],
)
def test_the_same_weights_logs_rates_and_steps(ranks, optimizers, layouts, options, tmp_path):
    def run():
        module = lambda: Classifier(optimizers, dropout=0.1)  # noqa: E731
        want = script(None, tmp_path, module, **options)
        assert want["steps"] == {1: 15, 2: 9 if optimizers is adamw_by_step else 21}[ranks]
        for keywords in layouts:
            assert_alike(script(keywords, tmp_path, module, **options), want)

    on(ranks, run)


@pytest.mark.parametrize(
    ("ranks", "keywords"),
    [(2, {"tp": 2}), (2, {"pp": 2}), pytest.param(4, {"pp": 2, "zero": 3}, marks=pytest.mark.long)],
)
def test_ranks_that_split_the_model_are_one_device(ranks, keywords, tmp_path):
    class InOrder(Classifier):
        def train_dataloader(self):
            sampler = torch.utils.data.DistributedSampler(ROWS, ranks // 2, rank() % (ranks // 2))
            return DataLoader(ROWS, 4, sampler=sampler)

        def on_train_end(self):
            late = torchmetrics.SumMetric()
            late.update(3)
            summed = self.trainer.strategy.reduce(torch.ones(()), reduce_op=torch.distributed.ReduceOp.SUM)
            self.counts = [late.compute(), summed]

    def fitted(keywords):
        trainer, module = trainer_of(keywords, tmp_path), InOrder()
        trainer.fit(module, module.train_dataloader(), DataLoader(ROWS, 7))
        return dict(module.state_dict()), dict(trainer.callback_metrics), module.counts

    assert_alike(on(ranks, fitted, keywords), on(ranks // 2, fitted, None) * 2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_checkpoints_resume_with_fmpt_and_without_and_stop_early(ranks, tmp_path):
    def saving(name):
        best = callbacks.ModelCheckpoint(tmp_path / name, "{epoch}", monitor="val_loss", save_top_k=-1)
        stopping = callbacks.EarlyStopping("val_loss", patience=2, min_delta=9)
        # Only fmpt's checkpoints have the generator that would shuffle.
        return {"callbacks": [best, stopping], "max_epochs": 4, "shuffle": False}

    def run():
        ours, theirs = {"zero": 3}, None
        script(ours, tmp_path, **saving("ours")), script(theirs, tmp_path, **saving("theirs"))
        want = script(theirs, tmp_path, resume=tmp_path / "theirs/epoch=0.ckpt", **saving("theirs"))
        assert want["steps"] == {1: 15, 2: 9}[ranks]
        for keywords, name in [(ours, "ours"), (ours, "theirs"), (theirs, "ours")]:
            assert_alike(script(keywords, tmp_path, resume=tmp_path / name / "epoch=0.ckpt", **saving(name)), want)
        loaded = Classifier.load_from_checkpoint(tmp_path / "ours/epoch=2.ckpt")
        assert_alike(dict(loaded.state_dict()), dict(torch.load(tmp_path / "theirs/epoch=2.ckpt")["state_dict"]))

    on(ranks, run)


class Noisy(Classifier):
    def __init__(self):
        super().__init__(dropout=0.3)
        self.smoothing = 0.0

    def on_train_start(self):
        torch.rand(())

    def on_train_epoch_start(self):
        if self.trainer.checkpoint_callback.every_n_epochs:  # Lightning skips this hook after a step's checkpoint
            torch.rand(())

    def training_step(self, batch, batch_idx):
        return super().training_step([batch[0] * random.random() + np.random.normal(), batch[1]], batch_idx)


class Resumable:
    """A loader that goes on from where a checkpoint left it, and adds noise to each batch."""

    def __init__(self):
        self.at = 0

    def __len__(self):
        return 4

    def __iter__(self):
        self.at %= len(self)
        while self.at < len(self):
            x, y = ROWS[self.at :: len(self)]
            self.at += 1
            yield x + torch.rand(()), y

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, saved):
        self.at = saved["at"]


WHEN_SAVED = {
    "at an epoch's end": ({}, lambda: DataLoader(ROWS, 8, shuffle=True)),
    "after validation": ({"save_on_train_epoch_end": False}, lambda: DataLoader(ROWS, 8, shuffle=True)),
    "after any step": ({"every_n_train_steps": 2}, Resumable),
}


@pytest.mark.parametrize("when", WHEN_SAVED)
@pytest.mark.parametrize(
    ("ranks", "keywords"), [(1, {}), (2, {"zero": 3, "amp": "bf16"}), (2, {"tp": 2}), (2, {"pp": 2})], ids=str
)
@pytest.mark.sweep(every=3)
def test_a_run_with_dropout_resumes_to_the_same_bits(ranks, keywords, when, tmp_path):
    every, loader = WHEN_SAVED[when]

    def fitted(name, seed, resume=None):
        saving = callbacks.ModelCheckpoint(tmp_path / name, "{step}", save_top_k=-1, **every)
        options = {"callbacks": [saving], "max_epochs": 2, "accumulate_grad_batches": 1}
        trainer, module = trainer_of(keywords, tmp_path, **options), Noisy()
        pl.seed_everything(0, verbose=False)  # which is also the sampler's
        torch.manual_seed(seed + rank())
        trainer.fit(module, loader(), DataLoader(ROWS, 28), ckpt_path=resume)
        return dict(module.state_dict())

    def run():
        want = fitted("straight", 0)
        *saved, _ = sorted((tmp_path / "straight").iterdir())
        assert saved
        for path in saved:
            assert "optimizer_states" in torch.load(path, "cpu", weights_only=True)
            assert same_bits(fitted("resumed", 7, path), want), path.name

    on(ranks, run)


def test_a_resumed_stream_loses_no_batch(tmp_path):
    class Stream(Resumable):
        __len__ = None

        def __iter__(self):
            for _ in range(3):
                self.at += 1
                yield ROWS[self.at :: 14]

    def fitted(keywords, epochs, resume=None):
        saving = callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        trainer, module = trainer_of(keywords, tmp_path, callbacks=[saving], max_epochs=epochs), Classifier()
        trainer.fit(module, Stream(), ckpt_path=resume)
        return module.seen

    fitted({}, 1)
    assert_alike(fitted({}, 3, tmp_path / "epoch=0.ckpt"), fitted(None, 3, tmp_path / "epoch=0.ckpt"))


def test_a_module_can_be_trained_after_a_prediction_in_inference_mode(tmp_path):
    module = Classifier()
    module.configure_model()
    with torch.inference_mode():
        (got,) = trainer_of({}, tmp_path).predict(module, DataLoader(ROWS, 28))
    want = module.net(X)
    want.sum().backward()
    assert_alike(got, want)


def test_either_package_takes_the_strategy(tmp_path):
    def fitted(package, strategy):
        class Module(package.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = models.mlp()

            def training_step(self, batch):
                return F.cross_entropy(self.net(batch[0]), batch[1])

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters(), 0.01)

        torch.manual_seed(0)
        module = Module()
        options = {"max_epochs": 1, "gradient_clip_val": 0.1, "logger": False, "enable_progress_bar": False}
        package.Trainer(strategy=strategy, default_root_dir=tmp_path, **options).fit(module, DataLoader(ROWS, 7))
        return dict(module.state_dict())

    want = fitted(pl, "auto")
    for package in (pytest.importorskip("pytorch_lightning"), pl):
        strategy = FmptStrategy()
        assert_alike(fitted(package, strategy), want)
        assert strategy.attached.metrics.grad_norm > 0


class Language(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = models.llama()

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3, momentum=0.9)


def test_spread_experts_train_as_under_ddp(tmp_path):
    def fitted(keywords):
        trainer, module = trainer_of(keywords, tmp_path, max_epochs=1, num_sanity_val_steps=0), Reports()
        module.model = mixtures.balanced()
        batches = models.text(5, 3)
        trainer.fit(module, DataLoader(batches, None), DataLoader(batches, None))
        return dict(module.state_dict()), dict(trainer.callback_metrics)

    assert_alike(on(2, fitted, {"ep": 2, "zero": 1}), on(2, fitted, None))


class Reports(Language):
    def training_step(self, batch):
        loss = super().training_step(batch)
        self.log("loss", loss, on_epoch=True, sync_dist=True, batch_size=1)
        return loss

    def validation_step(self, batch):
        self.log("tokens", batch["attention_mask"].sum().float(), reduce_fx="sum", sync_dist=True, batch_size=1)
        self.log("held_out", self.model(**batch).loss, sync_dist=True, batch_size=1)


@pytest.mark.parametrize(
    ("ranks", "keywords"),
    [
        (2, {"cp": 2}),
        pytest.param(4, {"cp": 2, "zero": 3}, marks=pytest.mark.long),
        pytest.param(4, {"pp": 2, "zero": 1, "remat": True}, marks=pytest.mark.long),
    ],
)
def test_a_language_model_logs_alike_on_every_rank_of_a_group(ranks, keywords, tmp_path):
    def fitted(keywords):
        trainer, module = trainer_of(keywords, tmp_path, max_epochs=1, num_sanity_val_steps=0), Reports()
        batches = models.text(8, 3)
        sampler = torch.utils.data.DistributedSampler(batches, 1, 0) if world() == 1 else None  # as Lightning adds
        trainer.fit(module, DataLoader(batches, None, sampler=sampler), DataLoader(batches, None))
        return dict(module.state_dict()), dict(trainer.callback_metrics)

    want = on(ranks // 2, fitted, None)
    by_rank = want * 2 if "pp" in keywords else [each for each in want for _ in range(2)]
    assert_alike(on(ranks, fitted, keywords), by_rank)


def test_fuse_unpad_and_compact_under_mixed_precision(tmp_path):
    def fitted(keywords, **options):
        trainer, module = trainer_of(keywords, tmp_path, max_epochs=1, **options), Language()
        first = nn.utils.parameters_to_vector(module.parameters()).detach()
        trainer.fit(module, DataLoader(models.text(8, 3), None))
        return nn.utils.parameters_to_vector(module.parameters()).detach() - first

    def run():
        want = fitted(None)
        assert (fitted({"fuse": True, "unpad": True, "zero": 3}) - want).norm() < 1e-4 * want.norm()
        assert (fitted({"compact": True, "zero": 3}, precision="bf16-mixed") - want).norm() < 3e-2 * want.norm()

    on(2, run)


def test_skipping_tuning_and_saving_after_fit(tmp_path):
    class Skips(Classifier):
        def __init__(self):
            super().__init__()
            self.lr = 0.01
            self.configure_model()

        def training_step(self, batch, batch_idx):
            return None if batch_idx in (2, 3) else super().training_step(batch, batch_idx)

        def on_train_batch_end(self, *args):
            pass

        def configure_optimizers(self):
            return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], self.lr)

    def fitted(keywords):
        trainer, module = trainer_of(keywords, tmp_path, max_epochs=1), Skips()
        trainer.fit(module, DataLoader(ROWS, 2))
        trainer.save_checkpoint(tmp_path / "after.ckpt")
        (saved,) = torch.load(tmp_path / "after.ckpt")["optimizer_states"]
        trainer, tuned = trainer_of(keywords, tmp_path, accumulate_grad_batches=1), Skips()
        tuned.training_step = lambda batch, batch_idx: Classifier.training_step(tuned, batch, batch_idx)
        curve = Tuner(trainer).lr_find(tuned, DataLoader(ROWS, 2), num_training=5, max_lr=0.01).results
        return dict(module.state_dict()), saved["state"], curve, dict(tuned.state_dict())

    assert_alike(fitted({}), fitted(None))


def test_hooks_may_load_weights_and_replace_buffers_and_the_summary_runs(tmp_path):
    class Loads(Classifier):
        def __init__(self):
            super().__init__()
            self.example_input_array = X
            self.register_buffer("decay", torch.ones(()))

        def forward(self, x):
            return self.net(x)

        def on_fit_start(self):
            self.net.load_state_dict(models.mlp(nn.Identity()).state_dict())

        def on_before_backward(self, loss):
            self.decay = self.decay * 0.9

    def fitted(keywords):
        trainer, module = trainer_of(keywords, tmp_path, max_epochs=1), Loads()
        trainer.callbacks.append(callbacks.ModelSummary())
        trainer.fit(module, DataLoader(ROWS, 2))
        assert module.example_input_array is X
        return dict(module.state_dict())

    def run():
        with pytest.warns(UserWarning, match="example_input_array"):
            assert_alike(fitted({"zero": 3}), fitted(None))

    on(2, run)


def test_what_cannot_be_honoured_is_refused_by_name_before_the_first_step(tmp_path):
    class OwnScaler(torch.amp.GradScaler):
        pass

    def subclass(**members):
        return type("Mine", (Classifier,), {"training_step": lambda self, batch: 1 / 0} | members)

    scaling = pl.plugins.MixedPrecision("16-mixed", "cpu", OwnScaler("cpu"))
    for keywords, members, options, message in [
        ({"weight": len}, {"training_step": lambda self, dataloader_iter: 1 / 0}, {}, "weight=.*dataloader_iter"),
        ({}, {}, {"plugins": [scaling]}, "OwnScaler"),
        ({}, {}, {"precision": "64"}, "DoublePrecision"),
        ({"amp": "fp16"}, {}, {"precision": "bf16-mixed"}, "amp='fp16' disagrees with precision"),
        ({"accum": 2}, {}, {}, "accumulate_grad_batches=3"),
        ({"clip": 1.0}, {}, {}, "gradient_clip_val=0.3"),
        ({"optimizer": fmpt.optim.sgd()}, {}, {}, "optimizer="),
        ({"zerro": 3}, {}, {}, "Did you mean 'zero'"),
    ]:
        with pytest.raises(fmpt.ConfigError, match=message):
            script(keywords, tmp_path, subclass(**members), **options)


def test_after_an_error_the_module_has_its_weights(tmp_path):
    class Fails(Classifier):
        def training_step(self, batch, batch_idx):
            self.log = lambda *args, **kwargs: None
            assert (batch_idx, rank()) != (4, 1)
            return super().training_step(batch, batch_idx)

    def run():
        trainer, module = trainer_of({"zero": 3}, tmp_path), Fails()
        with pytest.raises((AssertionError, fmpt.RankError)):
            trainer.fit(module, DataLoader(ROWS, 2))
        assert trainer.global_step == 1 and module.net(X).isfinite().all()

    on(2, run)
