"""QLoRA at ZeRO level 3: each rank holds its shard of the base model in 4 bits.

torchrun --nproc_per_node 2 qlora.py
"""

import sys

import peft
import torch
from data import loss_fn, padded, read_text, sentences
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import fmpt

NAME, OUT = "HuggingFaceTB/SmolLM2-135M-Instruct", sys.argv[1] if sys.argv[1:] else "runs/qlora"
folder = snapshot_download(NAME, allow_patterns=["*.json", "model.safetensors"])
with torch.device("meta"):
    base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))
batch = padded(sentences(read_text()[:2000], AutoTokenizer.from_pretrained(folder), 24)[:4])

step = fmpt.build_step(loss_fn, amp="bf16", zero=3, quantize="nf4", donate=True)
state = step.init(model, weights=folder)
for _ in range(3):
    state, metrics = step(state, step.shard(batch))
    if step.data_rank == 0:
        print(f"loss: {metrics.loss:.3f}")
final = step.evaluate(state, step.shard(batch)).loss
fmpt.export(state, OUT)

if step.data_rank == 0:
    print(fmpt.memory(state))
    in_4_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    base = AutoModelForCausalLM.from_pretrained(folder, quantization_config=in_4_bits, dtype=torch.float32)
    reloaded = peft.PeftModel.from_pretrained(base, OUT).train()
    batch = {key: values.to(base.device) for key, values in batch.items()}
    with torch.no_grad(), torch.autocast(base.device.type, torch.bfloat16):
        print(f"loss: {final:.3f} at the end, and loss: {loss_fn(reloaded, batch):.3f} as PEFT reloads it")
