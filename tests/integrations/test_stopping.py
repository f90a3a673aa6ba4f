"""Trouble on one rank under Lightning and the Trainer: all ranks stop, name the cause, and can save."""

import logging
import os
import signal

import lightning.pytorch as pl
import pytest
import safetensors.torch
import torch
import transformers
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader

import fmpt
from fmpt.integrations.lightning import FmptStrategy
from fmpt.integrations.transformers import with_fmpt
from tests import models
from tests.attached.test_meetings import assert_trained, ctrl_c, fail, made, signals
from tests.ranks import on, own_ranks, rank

pytestmark = pytest.mark.filterwarnings("ignore")


class Module(pl.LightningModule):
    def __init__(self, at):
        super().__init__()
        self.net, self.at = made()[0], at

    def training_step(self, batch, index):
        self.at("step", index)
        loss = models.mse(self.net, batch)
        self.log("loss", loss, sync_dist=True, batch_size=1)
        return loss

    def on_train_batch_start(self, batch, index):
        self.at("hook", index)

    def on_train_end(self):
        self.at("end", 2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Started(LightningEnvironment):
    """The test's ranks, which have a process group already."""

    creates_processes_externally = True

    def local_rank(self):
        return rank()


class FullDisk(pl.plugins.TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        if "elsewhere" not in str(path):
            raise OSError("the disk is full")
        super().save_checkpoint(checkpoint, path)


@pytest.mark.parametrize("zero", [pytest.param(0, marks=pytest.mark.long), 3])
def test_lightning_saves_on_all_ranks_after_trouble_on_one(zero, tmp_path):
    def stop(name, place, trouble, kinds, cause, updates, plugins=()):
        def at(reached, index):
            if (reached, index, rank()) == (place, 2, 1):
                trouble()

        module, folder = Module(at), tmp_path / name
        saving = pl.callbacks.ModelCheckpoint(folder, "saved", save_on_exception=True, every_n_epochs=9)
        quiet = dict.fromkeys(
            ["logger", "use_distributed_sampler", "enable_progress_bar", "enable_model_summary"], False
        )
        usual = {"devices": 2, "max_epochs": 1, "callbacks": [saving], "plugins": [Started(), *plugins]}
        trainer = pl.Trainer(strategy=FmptStrategy(zero=zero), **usual, **quiet)
        with signals(), pytest.raises(kinds[rank()], match=cause):
            trainer.fit(module, DataLoader(models.points(4), None))
        assert trainer.callbacks == [saving] and "on_exception" not in vars(saving)
        assert_trained(module.net, updates)
        trainer.save_checkpoint(folder / "elsewhere.ckpt")
        for file in ["elsewhere.ckpt"] + ["saved.ckpt"] * (not plugins):
            torch.testing.assert_close(torch.load(folder / file)["state_dict"], module.state_dict())

    def run():
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        for place, updates in {"hook": 2, "step": 2, "end": 4}.items():
            stop(place, place, fail, (fmpt.RankError, KeyError), "bad row", updates)
        stop("full", "hook", fail, (OSError, fmpt.RankError), "disk is full", 2, [FullDisk()])
        stop("ctrl_c", "hook", ctrl_c, (SystemExit, SystemExit), "1", 2)  # as Lightning ends after Ctrl-C
        stop("sigterm", "step", lambda: os.kill(os.getpid(), signal.SIGTERM), (fmpt.RankError, SystemExit), None, 3)

    on(2, run)


# The Trainer


def test_the_trainer_saves_on_all_ranks_after_trouble_on_one(tmp_path):
    def stop(name, place, trouble, kinds, cause, updates):
        def at(reached):
            if (reached, rank()) == (place, 0) and trainer.state.global_step == 2:
                trouble()

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.net = made()[0]

            def forward(self, **batch):
                at("step")
                return {"loss": models.mse(self.net, batch)}

        class Reaching(transformers.Trainer):
            def get_train_dataloader(self):
                return DataLoader(models.points(4), None, collate_fn=lambda batch: at("loader") or batch)

            def log(self, *args):
                at("log")

            def _save(self, *args, **kwargs):
                at("save")
                super()._save(*args, **kwargs)

            def _finalize_training(self, *args, **kwargs):
                at("end")
                return super()._finalize_training(*args, **kwargs)

        usual = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1, "save_steps": 2}
        plain = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
        steps = 2 if place == "end" else 4
        args = transformers.TrainingArguments(str(tmp_path / name), max_steps=steps, **usual, **plain)
        trainer = with_fmpt(Reaching, zero=3)(Net(), args, train_dataset=[])
        with signals(), pytest.raises(kinds[rank()], match=cause):
            trainer.train()
        assert_trained(trainer.model.net, updates)
        place = None
        trainer.save_model(tmp_path / name / "elsewhere")
        torch.distributed.barrier()
        saved = safetensors.torch.load_file(tmp_path / name / "elsewhere/model.safetensors")
        torch.testing.assert_close(saved, trainer.model.state_dict())

    def run():
        os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank())), MASTER_ADDR="127.0.0.1")
        os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2"), OMP_NUM_THREADS="1")
        for place in ("loader", "step", "log", "save", "end"):
            stop(place, place, fail, (KeyError, fmpt.RankError), "bad row", 2)
        stop("ctrl_c", "log", ctrl_c, (KeyboardInterrupt, KeyboardInterrupt), None, 2)

    with own_ranks(2) as ranks:  # accelerate keeps its state in the process
        ranks.run(run)
