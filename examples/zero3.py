"""distilgpt2 at ZeRO level 3 (FSDP), without loading the full model on any rank.

torchrun --nproc_per_node 2 examples/zero3.py
"""

import torch
from data import loss_fn, read_text, rows_of
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fmpt

folder = snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"])
with torch.device("meta"):  # shapes only: each rank will read its own part of the file
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))

step = fmpt.build_step(loss_fn, amp="bf16", zero=3, remat=True, optimizer=fmpt.optim.adamw(1e-4), donate=True)
state = step.init(model.train(), weights=folder, seed=0)

ids = rows_of(AutoTokenizer.from_pretrained(folder)(read_text()[:2000])["input_ids"], 32)[:4]
for _ in range(3):
    state, metrics = step(state, step.shard({"input_ids": ids, "labels": ids}))
    if step.data_rank == 0:
        print(f"loss: {metrics.loss:.3f}")
if step.data_rank == 0:
    print(fmpt.memory(state))
