"""QLoRA on a mixture of experts: each rank holds half of the experts in 4 bits, and their adapters.

torchrun --nproc_per_node 2 mixture.py
"""

import sys
from pathlib import Path

import peft
import torch
from data import loss_fn, padded, read_text, sentences
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fmpt

NAME, OUT = "ibm-granite/granite-3.1-1b-a400m-instruct", Path(sys.argv[1] if sys.argv[1:] else "runs/mixture")
folder = snapshot_download(NAME, allow_patterns=["*.json", "*.safetensors"])
stacks = ["experts.gate_up_proj", "experts.down_proj"]
lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], target_parameters=stacks)
with torch.device("meta"):
    model = peft.get_peft_model(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)), lora)
batch = padded(sentences(read_text()[:2000], AutoTokenizer.from_pretrained(folder), 24)[:4])

step = fmpt.build_step(loss_fn, optimizer=fmpt.optim.adamw(3e-4), amp="bf16", ep=2, quantize="nf4", donate=True)
state = step.init(model, weights=folder)
for _ in range(3):
    state, metrics = step(state, step.shard(batch))
    if step.data_rank == 0:
        print(f"loss: {metrics.loss:.3f}")
final = step.evaluate(state, step.shard(batch)).loss
fmpt.export(state, OUT / "adapter")
fmpt.export(state, OUT / "merged", merge=True, dtype=torch.bfloat16)

if step.data_rank == 0:
    print(fmpt.memory(state))
    print(f"loss: {final:.3f} at the end")
    with torch.no_grad():
        merged = AutoModelForCausalLM.from_pretrained(OUT / "merged")
        print(f"loss: {loss_fn(merged, batch):.3f} as transformers reloads the merged model")
        del merged
        # transformers cannot hold experts in 4 bits, so here the adapter is on a base that is not rounded.
        adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), OUT / "adapter")
        print(f"loss: {loss_fn(adapted, batch):.3f} as PEFT reloads the adapter")
