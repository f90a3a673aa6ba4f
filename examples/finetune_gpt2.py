"""Fine-tunes distilgpt2 with fp16, ZeRO-2 and accumulation. Run it with python, or under torchrun."""

import argparse
import sys

import torch
from data import loss_fn, read_text, rows_of
from transformers import AutoModelForCausalLM, AutoTokenizer

import fmpt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", metavar="FILE", help="your own text (default: Python's reference pages)")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--prompt", default=None, help="for the sample (default: the start of a held-out row)")
options = parser.parse_args()

NAME, LENGTH = "distilbert/distilgpt2", 48
text = " ".join(read_text(options.text).split())
tokenizer = AutoTokenizer.from_pretrained(NAME)
rows = rows_of(tokenizer(text)["input_ids"], LENGTH)
if len(rows) < 4:
    sys.exit(f"The text is too short to hold some out. It needs at least {4 * LENGTH} tokens.")
rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
held_out, training = rows.tensor_split([min(16, len(rows) // 4)])

rate = fmpt.schedules.warmup(fmpt.schedules.cosine(3e-4, options.steps), 2, start=1e-4)
step = fmpt.build_step(loss_fn, amp="fp16", zero=2, accum=5, optimizer=fmpt.optim.adamw(rate), donate=True)
state = step.init(AutoModelForCausalLM.from_pretrained(NAME).train(), seed=0)
say = print if step.data_rank == 0 else lambda *words: None
say(f"{step}\n{state}")


def held_out_loss(state):
    return float(step.evaluate(state, step.shard({"input_ids": held_out, "labels": held_out})).loss)


say(f"held-out loss before: {held_out_loss(state):.3f}")
batches = [{"input_ids": ids, "labels": ids} for ids in training.split(10)]
state, history = fmpt.fit(step, state, batches, steps=options.steps, shard=True)
say(f"{int(state.step)} updates; {sum(history['skipped']):.0f} steps were skipped while the loss scale settled")
say(f"held-out loss after:  {held_out_loss(state):.3f}")

if step.data_rank == 0:
    torch.manual_seed(0)
    prompt = tokenizer(options.prompt or tokenizer.decode(held_out[0, :8]), return_tensors="pt")
    settings = {"max_new_tokens": 32, "do_sample": True, "top_k": 20, "pad_token_id": tokenizer.eos_token_id}
    sample = fmpt.apply(state, lambda model, prompt: model.generate(**prompt, **settings), prompt)
    print("sample:", tokenizer.decode(sample[0]))
