"""Packed rows under the Trainer, TRL and Lightning give what padded rows give without fmpt."""

import functools

import datasets
import lightning.pytorch as pl
import pytest
import torch
import transformers
import trl

from fmpt.integrations.lightning import FmptStrategy
from fmpt.integrations.transformers import with_fmpt
from tests import oracle
from tests.integrations.test_trainer import arguments, assert_alike, outcome, rows, tokenizer
from tests.transforms.packed import loss_apart
from tests.transforms.test_packing import BATCHES, hybrid, llama

pytestmark = pytest.mark.filterwarnings("ignore")
ONE_BATCH = {"per_device_train_batch_size": 6, "per_device_eval_batch_size": 6, "gradient_accumulation_steps": 1}


def seeded(make):
    torch.manual_seed(0)
    return make()


def results(trainer):
    before = trainer.evaluate()["eval_loss"]
    found = outcome(trainer)
    return before, found["weights"], found["log"][-1]["eval_loss"]


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("make", [llama, hybrid])
@pytest.mark.parametrize("offsets", [False, True])
def test_the_trainer_with_flattened_batches(make, offsets, tmp_path):
    flattening = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=offsets, return_seq_idx=offsets)
    padding = transformers.DataCollatorForSeq2Seq(tokenizer())
    ours = with_fmpt(transformers.Trainer)(seeded(make), arguments(tmp_path, **ONE_BATCH), flattening, rows(6), rows(6))
    stock = transformers.Trainer(seeded(make), arguments(tmp_path, **ONE_BATCH), padding, rows(6), rows(6))
    assert_alike(results(ours), results(stock))


@pytest.mark.sweep(every=2)
@pytest.mark.parametrize("make", [llama, hybrid])
@pytest.mark.parametrize("setting", ["packing", "padding_free"])
def test_trl(make, setting, tmp_path):
    def trainer(kind, **changes):
        data = datasets.Dataset.from_list([{"input_ids": row["input_ids"]} for row in rows(6)])
        args = arguments(tmp_path, trl.SFTConfig, **ONE_BATCH, **changes)
        return kind(seeded(make), args, train_dataset=data, eval_dataset=data, processing_class=tokenizer())

    longest = 24 if setting == "packing" else None
    ours = trainer(with_fmpt(trl.SFTTrainer), max_length=longest, **{setting: True})
    assert_alike(results(ours), results(trainer(trl.SFTTrainer)))


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = seeded(hybrid)

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_lightning():
    batches = [BATCHES["rows"], BATCHES["padded"]]
    module = Module()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = pl.Trainer(strategy=FmptStrategy(), accelerator="cpu", max_epochs=1, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
    plain, _ = oracle.plain(seeded(hybrid), loss_apart, batches, functools.partial(torch.optim.SGD, lr=0.1))
    torch.testing.assert_close(module.model.state_dict(), plain.state_dict())
