"""Fine-tunes an encoder with a new head, and stops early on F1. If killed, it resumes to a bit-identical result.

torchrun --nproc_per_node 2 classify.py [FOLDER]
"""

import sys

import torch
from data import about_exceptions, loss_fn
from huggingface_hub import snapshot_download
from torchmetrics.classification import BinaryF1Score
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import fmpt
from fmpt.callbacks import early_stopping, keep_best

NAME, OUT = "sentence-transformers/all-MiniLM-L6-v2", sys.argv[1] if sys.argv[1:] else "runs/classify"
folder = snapshot_download(NAME, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
training, held_out, unseen = about_exceptions(AutoTokenizer.from_pretrained(folder))
with torch.device("meta"):
    model = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(folder, num_labels=2))


def classify(model, batch):
    return model(**batch).logits.argmax(-1), batch["labels"]


def scores(state, batches=held_out):
    return {"f1": BinaryF1Score()(*fmpt.predict(state, classify, batches))}


step = fmpt.build_step(loss_fn, optimizer=fmpt.optim.adamw(1e-4), zero=2, clip=1.0, donate=True)
state = step.init(model, weights=folder, seed=0)
steering = [keep_best(f"{OUT}/best", "f1", "max"), early_stopping("f1", "max", patience=2)]
every_fourth_call = {"validation": scores, "validate_every": 4, "checkpoint": f"{OUT}/run", "checkpoint_every": 4}
state, history = fmpt.fit(step, state, training, epochs=10, shard=True, callbacks=steering, **every_fourth_call)
best = fmpt.load(f"{OUT}/best", like=state)
fmpt.export(best, f"{OUT}/model")
f1 = scores(best, unseen)["f1"]
if step.data_rank == 0:
    print(f"stopped after {len(history)} calls; the best was call {int(best.calls)}; F1 on unseen sentences: {f1:.3f}")
