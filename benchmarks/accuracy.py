"""The error of a 16-bit gradient on a pretrained model, beside plain autocast's: python -m benchmarks.accuracy"""

import argparse
from pydoc_data.topics import topics

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fmpt
from benchmarks import common
from fmpt.sharding.comm.devices import compute_device
from fmpt.tools.precision import fast_products

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
SCALES = {"bf16": 1, "fp16": 1024}
ROWS, LENGTH = 4, 64


def loss_fn(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


def plain(model, ids, amp=None):
    """The gradient of fp32 weights, under torch.autocast if `amp` is given."""
    scale = SCALES.get(amp, 1)
    dtype = DTYPES.get(amp, torch.bfloat16)
    with fast_products(ids.device, dtype):
        with torch.autocast(ids.device.type, dtype, enabled=amp is not None):
            loss = loss_fn(model, ids)
        (loss * scale).backward()
    gradient = {name: weight.grad / scale for name, weight in model.named_parameters() if weight.requires_grad}
    model.zero_grad()
    return gradient


def error(got, want):
    wrong = sum((got[name] - grad).square().sum() for name, grad in want.items())
    return float((wrong / sum(grad.square().sum() for grad in want.values())).sqrt())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--amp", default="bf16", choices=DTYPES)
    parser.add_argument("--batches", type=int, default=4)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--fuse", action="store_true")
    options = parser.parse_args()

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if options.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    model.to(compute_device()).eval()  # without dropout
    text = AutoTokenizer.from_pretrained(options.model)(topics["specialnames"], return_tensors="pt")["input_ids"][0]
    batches = text[: options.batches * ROWS * LENGTH].view(-1, ROWS, LENGTH).to(compute_device())
    amp = fmpt.amp(options.amp, loss_scale=SCALES[options.amp])
    step = fmpt.build_step(loss_fn, amp=amp, fuse=options.fuse, optimizer=fmpt.optim.sgd(0))
    state = step.init(model)

    rows = []
    for number, ids in enumerate(batches):
        want = plain(model, ids)
        ours = error(step.gradients(state, ids).values, want)
        theirs = error(plain(model, ids, options.amp), want)
        rows.append([str(number), f"{ours:.4f}", f"{theirs:.4f}", f"{ours / theirs:.2f}"])
    common.publish("accuracy", rows, ["batch", "fmpt", "plain autocast", "ratio"], rows)


if __name__ == "__main__":
    main()
