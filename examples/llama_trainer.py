"""LoRA on a Llama that was loaded in fp16, under the Hugging Face Trainer with fp16=True. One line adds fmpt.

torchrun --nproc_per_node 2 llama_trainer.py [--tiny]
"""

import argparse

import peft
import torch
from data import read_text, sentences
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from fmpt.integrations.transformers import with_fmpt

Trainer = with_fmpt(Trainer, zero=3)

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
parser = argparse.ArgumentParser()
parser.add_argument("--tiny", action="store_true", help="a far smaller model, with random weights")
parser.add_argument("--out", default="runs/llama")
options = parser.parse_args()

if options.tiny:
    sizes = {"hidden_size": 36, "head_dim": 4, "intermediate_size": 32, "num_hidden_layers": 2}
    base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(NAME, **sizes), dtype=torch.float16)
else:
    base = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float16)
model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
tokenizer = AutoTokenizer.from_pretrained(NAME)
rows = [{"input_ids": ids, "labels": ids} for ids in sentences(read_text()[:4000], tokenizer, 24)[:8]]

arguments = TrainingArguments(
    options.out,
    fp16=True,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=1e-2 if options.tiny else 1e-3,
    max_steps=6,
    logging_steps=1,
    disable_tqdm=True,
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), rows)
trainer.train()
trainer.save_model()
if trainer.is_world_process_zero():
    print(*(f"loss: {row['loss']:.3f}" for row in trainer.state.log_history if "loss" in row), sep="\n")
