"""GRPO at ZeRO level 3: distilgpt2 learns to write words without the letter e.

torchrun --nproc_per_node 2 examples/grpo.py [--tiny]
"""

import copy
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

import fmpt

GROUP, LENGTH, TINY = 8, 12, "--tiny" in sys.argv  # completions of a prompt, and their tokens
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
torch.manual_seed(0)
settings = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}  # or training would differ from sampling
if TINY:
    model = AutoModelForCausalLM.from_config(GPT2Config(vocab_size=128, n_embd=32, n_layer=4, n_head=2, **settings))
else:
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **settings).train()
openings = ["Last night I", "My old dog", "This city is", "You can always", "On Monday we", "A good book"]
prompts = torch.tensor(tokenizer(openings)["input_ids"]) % model.config.vocab_size


def reward(completion):
    words = [tokenizer.decode(token).strip().lower() for token in completion.tolist()]
    return sum(word.isalpha() and "e" not in word for word in words) / LENGTH


def log_probabilities(model, ids):
    logits = model(ids[:, :-1], logits_to_keep=LENGTH).logits
    return logits.log_softmax(2).gather(2, ids[:, -LENGTH:, None]).squeeze(2)


def rollout(state):
    """fit calls this with the newest state, and with random numbers that follow from that state and this rank."""
    ids = prompts[torch.randperm(len(prompts))[:2]].repeat_interleave(GROUP, 0)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": LENGTH, "eos_token_id": None}
    ids = fmpt.apply(state, lambda model, ids: model.generate(ids, attention_mask=ids >= 0, **options), ids).cpu()
    rewards = torch.tensor([reward(row[-LENGTH:]) for row in ids]).view(-1, GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    return {"ids": ids, "rewards": rewards.flatten(), "advantages": advantages.flatten()}


def grpo(policy, batch, reference):
    now = log_probabilities(policy, batch["ids"])
    gap = log_probabilities(reference, batch["ids"]) - now
    kl = gap.exp() - gap - 1
    ratio = (now - now.detach()).exp()  # with one update for each rollout it is 1, and needs no clipping
    loss = (0.02 * kl - ratio * batch["advantages"][:, None]).mean()
    return loss, {"reward": batch["rewards"].mean(), "kl": kl.mean()}


def show(row):
    print(f"reward: {row['aux/reward']:.3f}  kl: {row['aux/kl']:.3f}")


step = fmpt.build_step(grpo, zero=3, clip=1.0, optimizer=fmpt.optim.adamw(1e-2 if TINY else 2e-4), donate=True)
reference = step.init(copy.deepcopy(model).requires_grad_(False))
fmpt.fit(step, step.init(model), rollout, steps=16 if TINY else 8, args=(reference,), log=show, progress=False)
