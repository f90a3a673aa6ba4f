"""LoRA on a Llama that was loaded in fp16. Its frozen parameters cost 2 bytes each."""

import peft
import torch
from data import loss_fn, padded, read_text, sentences
from transformers import AutoModelForCausalLM, AutoTokenizer

import fmpt

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
base = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float16)
model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).train()
batch = padded(sentences(read_text()[:2000], AutoTokenizer.from_pretrained(NAME), 24)[:3])

step = fmpt.build_step(
    loss_fn,
    amp="fp16",
    optimizer=fmpt.optim.adamw(1e-3),
)
state = step.init(model)
for _ in range(4):
    state, metrics = step(state, step.shard(batch))
    print(f"loss: {metrics.loss:.3f}")

held, frozen = fmpt.memory(state), sum(weight.numel() for weight in model.parameters() if not weight.requires_grad)
print(held, fmpt.memory(fmpt.build_step(loss_fn).init(model)), sep="\n")
print(f"bytes a frozen weight: {sum(n for (field, *_), n in held.bytes.items() if 'frozen' in field) / frozen:.2f}")
