"""Each front end with fmpt and without, in turns: python -m benchmarks.one_line"""

import argparse
import functools
import logging
import os
import statistics
import tempfile
import warnings

import lightning as L
import numpy as np
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fmpt
from benchmarks import common, finetune, front_ends, trainers, turns


def few_tokens(generator, accum=1):
    return [finetune.full(4, 32, generator)[0] for _ in range(accum)]


WORKLOADS = {"4x32": few_tokens, "4 x 4x32": lambda generator: few_tokens(generator, 4)}


class Module(L.LightningModule):
    def __init__(self, model, clock):
        super().__init__()
        self.model, self.clock = model, clock

    def configure_model(self):
        if self.device_mesh is not None:
            options = {
                "mesh": self.device_mesh["data_parallel"],
                "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
            }
            for block in self.model.transformer.h:
                fully_shard(block, **options)
            fully_shard(self.model, **options, reshard_after_forward=False)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), **trainers.ADAMW, fused=True)
        optimizer.register_step_post_hook(self.clock.step_has_ended)
        return optimizer

    def training_step(self, batch):
        return common.loss_fn(self.model, batch)


class Started(LightningEnvironment):
    creates_processes_externally = True


def lightning(model, steps, how, clock):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    ranks = dist.get_world_size()
    if isinstance(how, dict):
        strategy = fmpt.integrations.lightning.FmptStrategy(**how)
    else:
        strategy = ModelParallelStrategy(ranks, 1) if how == "FSDP2" else "ddp" if ranks > 1 else "auto"
    options = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options |= {"max_epochs": 1, "accumulate_grad_batches": len(steps[0]), "use_distributed_sampler": False}
    trainer = L.Trainer(strategy=strategy, devices=ranks, precision="bf16-mixed", plugins=[Started()], **options)
    trainer.fit(Module(model, clock), torch.utils.data.DataLoader([piece for step in steps for piece in step], None))


def hugging_face(model, steps, how, clock):
    class Timed(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            clock.step_has_ended()

    ranks = dist.get_world_size()
    options = front_ends.arguments(steps, "bf16") | {"logging_steps": 1000, "ddp_find_unused_parameters": False}
    kind = (
        fmpt.integrations.transformers.with_fmpt(transformers.Trainer, **how)
        if isinstance(how, dict)
        else transformers.Trainer
    )
    collator = transformers.DataCollatorForSeq2Seq(front_ends.tokenizer())
    arguments = transformers.TrainingArguments(**options)
    trainer = kind(
        model, arguments, collator, front_ends.rows([step for step in steps for _ in range(ranks)]), callbacks=[Timed]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def train(front_end, model, plan, how, count, clock):
    warnings.simplefilter("ignore")
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    generator = torch.Generator().manual_seed(0)
    steps = [WORKLOADS[plan](generator) for _ in range(count)]
    common.share_fmpts_scheduling()
    products = trainers.products(None if isinstance(how, dict) else "bf16")
    with tempfile.TemporaryDirectory() as folder, products:
        os.chdir(folder)
        front_end(common.build(model), steps, how, clock)


MODEL = "gpt2-fused-gelu"
CASES = [  # the model, workload, ranks, fmpt's keywords, the front end's own way, a run's turns, and a turn's steps
    (lightning, MODEL, "4x32", 1, {}, "stock", 12, 3),
    (hugging_face, MODEL, "4x32", 1, {}, "stock", 12, 3),
    (lightning, MODEL, "4 x 4x32", 2, {}, "DDP", 8, 2),
    (lightning, MODEL, "4x32", 2, {"zero": 3}, "FSDP2", 12, 2),
]


def measure(front_end, model, plan, ranks, keywords, peer, count, steps_a_turn, runs):
    """A row of the table."""
    ours, theirs = [], []
    for run in range(runs):
        sides = [(ours, keywords), (theirs, peer)][:: 1 if run % 2 else -1]
        programs = [functools.partial(train, front_end, model, plan, how, count * steps_a_turn) for _, how in sides]
        for (found, _), seconds in zip(sides, turns.in_turns(programs, ranks, steps_a_turn), strict=True):
            found += seconds
    our_time, their_time = (f"{statistics.median(each) * 1e3:.0f}" for each in (ours, theirs))
    low, median, high = statistics.quantiles(np.divide(theirs, ours))
    ratio = f"{median:.2f}x ({low:.2f}-{high:.2f})"
    return [front_end.__name__, plan, str(ranks), str(keywords), our_time, f"{peer} {their_time}", ratio]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)))
    options = parser.parse_args()
    header = ["front end", "workload", "ranks", "keywords", "fmpt, ms", "without, ms", "ratio"]
    rows = []
    for at in options.cases:
        rows.append(measure(*CASES[at], options.runs))
        common.publish("one_line", rows, header, rows)  # each time, since the whole takes minutes


if __name__ == "__main__":
    main()
