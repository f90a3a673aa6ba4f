"""Fine-tunes distilgpt2 with fp16, ZeRO-2 and gradient accumulation. It runs under torchrun too."""

import argparse
import random
import sys

import torch
from data import loss_fn, padded, read_text, sentences
from transformers import AutoModelForCausalLM, AutoTokenizer

import fmpt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", metavar="FILE", help="your own text (default: Python's reference pages)")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--prompt", default=None, help="for the sample (default: the start of a held-out row)")
options = parser.parse_args()

NAME, LENGTH = "distilbert/distilgpt2", 48
tokenizer = AutoTokenizer.from_pretrained(NAME)
rows = sentences(read_text(options.text), tokenizer, LENGTH)
if len(rows) < 4:
    sys.exit("The text is too short to hold some out. It needs at least four sentences.")
random.Random(0).shuffle(rows)
kept_back = min(16, len(rows) // 4)
held_out, training = padded(rows[:kept_back]), rows[kept_back:]

rate = fmpt.schedules.warmup(fmpt.schedules.cosine(3e-4, options.steps), 2, start=1e-4)
step = fmpt.build_step(
    loss_fn,
    amp="fp16",
    zero=2,
    accum=5,
    optimizer=fmpt.optim.adamw(rate),
    donate=True,
)
state = step.init(AutoModelForCausalLM.from_pretrained(NAME).train(), seed=0)
say = print if step.data_rank == 0 else lambda *words: None
say(f"{step}\n{state}")


def held_out_loss(state):
    return float(step.evaluate(state, step.shard(held_out)).loss)


say(f"held-out loss before: {held_out_loss(state):.3f}")
batches = [padded(training[start : start + 20]) for start in range(0, len(training), 20)]
state, history = fmpt.fit(step, state, batches, steps=options.steps, shard=True)
say(f"{int(state.step)} updates; {sum(history['skipped']):.0f} steps were skipped while the loss scale settled")
say(f"held-out loss after:  {held_out_loss(state):.3f}")

if step.data_rank == 0:
    torch.manual_seed(0)
    prompt = tokenizer(options.prompt or tokenizer.decode(rows[0][:8]), return_tensors="pt")
    settings = {"max_new_tokens": 32, "do_sample": True, "top_k": 20, "pad_token_id": tokenizer.eos_token_id}
    sample = fmpt.apply(state, lambda model, prompt: model.generate(**prompt, **settings), prompt)
    print("sample:", tokenizer.decode(sample[0]))
