"""TRL's GRPO and DPO with fmpt and without, in turns: python -m benchmarks.post_training

GRPO's answers come from a table, so its step is its update. TRL has its fastest settings: its own chunked head, fused
AdamW and no recomputation.
"""

import argparse
import copy
import functools
import os
import tempfile
import warnings

import datasets
import numpy as np
import tokenizers
import torch
import transformers
import trl

from benchmarks import common, skipping, turns
from fmpt.integrations.transformers import with_fmpt

STEPS_A_TURN = 2


def tokenizer():
    words = {"<pad>": 0, "</s>": 1} | {str(at): at for at in range(2, skipping.VOCABULARY)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


def as_text(ids):
    return "".join(f" {number}" for number in ids.tolist())


def grpo(model, steps, generator, options):
    examples = [example for _ in range(steps) for example in skipping.WORKLOADS["groups"](generator)]
    waiting = iter(examples)

    def rollout(prompts, trainer):
        some = [next(waiting) for _ in prompts]
        answers = [[*answer.tolist(), 1] for _, answer in some]
        return {"prompt_ids": [prompt.tolist() for prompt, _ in some], "completion_ids": answers, "logprobs": None}

    def reward(completions, **_):
        return [float(len(completion) % 7) for completion in completions]

    data = datasets.Dataset.from_list([{"prompt": as_text(prompt)} for prompt, _ in examples[::8]])
    config = trl.GRPOConfig(**options, per_device_train_batch_size=8, num_generations=8, shuffle_dataset=False)
    return trl.GRPOTrainer, {"args": config, "train_dataset": data, "reward_funcs": reward, "rollout_func": rollout}


def dpo(model, steps, generator, options):
    examples = [example for _ in range(steps) for example in skipping.WORKLOADS["pairs"](generator)]
    rows = []
    for (prompt, chosen), (_, rejected) in zip(examples[::2], examples[1::2], strict=True):
        rows.append({"prompt": as_text(prompt), "chosen": as_text(chosen), "rejected": as_text(rejected)})
    config = trl.DPOConfig(**options, per_device_train_batch_size=4)
    data = datasets.Dataset.from_list(rows)
    return trl.DPOTrainer, {"args": config, "train_dataset": data, "ref_model": copy.deepcopy(model)}


def train(setup, is_ours, steps, clock):
    class Timed(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            clock.step_has_ended()

    warnings.simplefilter("ignore")
    torch.set_num_threads(os.cpu_count())
    datasets.disable_progress_bars()
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    model = skipping.qwen2()
    with tempfile.TemporaryDirectory() as folder:
        options = {"output_dir": folder, "max_steps": steps, "gradient_accumulation_steps": skipping.MICROBATCHES}
        options |= {"bf16": bool(skipping.usual_amp()), "use_cpu": not torch.cuda.is_available()}
        options |= {"gradient_checkpointing": False, "optim": "adamw_torch_fused", "logging_steps": 1000}
        options |= {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "ddp_find_unused_parameters": False}
        kind, arguments = setup(model, steps, torch.Generator().manual_seed(0), options)
        kind = with_fmpt(kind) if is_ours else kind
        trainer = kind(model=model, processing_class=tokenizer(), callbacks=[Timed], **arguments)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def measure(setup, count):
    programs = [functools.partial(train, setup, is_ours, (count + 1) * STEPS_A_TURN) for is_ours in (True, False)]
    ours, theirs = map(np.array, turns.in_turns(programs, 1, STEPS_A_TURN))
    shares = ours / theirs
    share = f"{ours.sum() / theirs.sum():.2f} ({shares.min():.2f}-{shares.max():.2f})"
    return [setup.__name__.upper(), f"{ours.mean() * 1e3:.0f}", f"{theirs.mean() * 1e3:.0f}", share]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainers", nargs="*", default=["grpo", "dpo"])
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    rows = []
    for name in options.trainers:
        rows.append(measure({"grpo": grpo, "dpo": dpo}[name], options.turns))
        common.publish("post_training", rows, ["trainer", "fmpt, ms", "stock, ms", "of stock's time"], rows)


if __name__ == "__main__":
    main()
