"""The Hugging Face Trainer and TRL's SFTTrainer as peers: the real `train()`, let run one step at a time."""

import os
import queue
import tempfile
import threading

import torch
import torch.distributed as dist
import transformers

from benchmarks.trainers import ADAMW


class _Turns(transformers.TrainerCallback):
    """Holds the trainer's thread after each step. Its loader reads ahead, so it is given all batches at the start."""

    def __init__(self):
        self.go, self.done = queue.SimpleQueue(), queue.SimpleQueue()

    def on_train_begin(self, *args, **kwargs):
        self.go.get()

    def on_log(self, args, state, control, logs, **kwargs):
        self.done.put(logs["loss"])
        self.go.get()


def _one_step_a_call(trainer):
    turns = _Turns()
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(turns)

    def run():
        try:
            trainer.train()
        except Exception as error:
            turns.done.put(error)

    def train(batch):
        turns.go.put(None)
        loss = turns.done.get()
        if isinstance(loss, Exception):
            raise loss
        return torch.tensor(float(loss))

    threading.Thread(target=run, daemon=True).start()
    return train


def arguments(steps, amp):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE") if dist.get_world_size() == 1 else ():
        os.environ.pop(name, None)  # or the one rank would be wrapped in DDP
    return {
        **{"output_dir": tempfile.mkdtemp(), "save_strategy": "no", "report_to": [], "disable_tqdm": True},
        **{"per_device_train_batch_size": len(steps[0][0]["input_ids"]), "gradient_accumulation_steps": len(steps[0])},
        **{"learning_rate": ADAMW["lr"], "weight_decay": ADAMW["weight_decay"], "lr_scheduler_type": "constant"},
        **{"bf16": bool(amp), "use_cpu": not torch.cuda.is_available(), "optim": "adamw_torch_fused"},
        **{"logging_steps": 1, "num_train_epochs": 1, "train_sampling_strategy": "sequential"},
    }


def rows(steps):
    found = []
    for piece in (piece for step in steps for piece in step):
        for at, length in enumerate(piece["attention_mask"].sum(1).tolist()):
            found.append({key: piece[key][at, :length].tolist() for key in ("input_ids", "labels")})
    return found


def tokenizer():
    """Rows are tokens already, so it only pads."""
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<pad>")


def trainer(model, steps, amp, **more):
    args = transformers.TrainingArguments(**arguments(steps, amp), **more)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer())
    return _one_step_a_call(transformers.Trainer(model, args, collator, rows(steps)))


def sft_trainer(model, steps, amp, **more):
    import datasets
    import trl

    datasets.disable_progress_bars()
    args = trl.SFTConfig(**arguments(steps, amp), **more)
    data = datasets.Dataset(datasets.table.InMemoryTable.from_pylist(rows(steps)), fingerprint="benchmark")
    return _one_step_a_call(trl.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer()))
