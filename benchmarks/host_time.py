"""A step's time on the host, against bare forward and backward: python -m benchmarks.host_time

The model is a Llama of 32 layers that are so thin that arithmetic takes no time. What is left bounds a step on a fast
GPU: Python, the dispatcher and autograd.
"""

import argparse
import contextlib
import copy
import dataclasses
import functools
import itertools
import time
from unittest import mock

import peft
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
import transformers

import fmpt
from benchmarks import common, trainers
from fmpt.sharding.comm.devices import compute_device
from fmpt.sharding.comm.mesh import Mesh
from fmpt.transforms.amp import cpu

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
AMP = {"fp32": None, "bf16": "bf16"}
LAYERS = 2 if common.SMALL else 32
CASES = [(0, 1, "none"), (3, 2, "queued")]  # the level, the ranks, and their messages
if torch.cuda.device_count() != 1:  # ranks that share a GPU have no NCCL to time
    CASES.append((3, 2, "real"))


def thin_llama(adapted):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": LAYERS, "vocab_size": 256}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, use_cache=False)
    model = transformers.LlamaForCausalLM(config)
    if adapted:
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    return model.train()


def runs(adapted, zero, precision):
    """The bare passes have weights in the compute dtype already, and neither an update nor messages."""
    device, dtype = compute_device(), DTYPES[precision]
    model, ids = thin_llama(adapted), torch.arange(8).view(1, 8)
    bare_model, bare_ids = copy.deepcopy(model).to(device, dtype), ids.to(device)
    weights = [weight for weight in bare_model.parameters() if weight.requires_grad]
    step = fmpt.build_step(common.loss_fn, amp=AMP[precision], zero=zero, clip=1.0, donate=True)
    states = [step.init(model)]

    def bare():
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
            loss = common.loss_fn(bare_model, bare_ids)
        loss.backward()
        for weight in weights:
            weight.grad = None

    def ours():
        states.append(step(states.pop(), ids)[0])

    return {"fmpt": ours, "bare": bare}


def peer(adapted, zero, precision):
    """A plain loop with autocast and fused AdamW at level 0, and FSDP2 at level 3."""
    trainer = functools.partial(trainers.fsdp2, zero=3) if zero else trainers.autocast
    train = trainer(thin_llama(adapted), 1, AMP[precision])
    return functools.partial(train, torch.arange(8, device=compute_device()).view(1, 8))


def as_on_nccl():
    """Tensors take NCCL's path, through collectives that return at once with this rank's values. Votes are real."""
    queue, group = dist.new_group(backend="fake"), Mesh.group
    queued = functools.cache(lambda real: dataclasses.replace(real, device=queue, direct=False))
    return mock.patch.object(Mesh, "group", lambda mesh, *axes: queued(group(mesh, *axes)))


def measure(zero, messages, precisions, rounds):
    cpu.has_units = lambda dtype: True  # a GPU never has its products widened
    found = {}
    for precision, trained in itertools.product(precisions, ["all", "LoRA"]):
        each = runs(trained == "LoRA", zero, precision)  # with real messages, or a rank would start from garbage
        if messages != "queued":
            each["peer"] = peer(trained == "LoRA", zero, precision)
        with as_on_nccl() if messages == "queued" else contextlib.nullcontext():
            found[f"{zero} {messages} {precision} {trained}"] = common.interleaved(each, rounds, 2, time.thread_time)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zero", type=int, nargs="+", default=[0, 3])
    parser.add_argument(
        "--precision", nargs="+", default=list(DTYPES) if torch.cuda.is_available() else ["fp32"], choices=DTYPES
    )
    parser.add_argument("--rounds", type=int, default=2 if common.SMALL else 15)
    options = parser.parse_args()

    times = {}
    for zero, ranks, messages in CASES:
        if zero in options.zero:
            times |= fmpt.launch(measure, ranks, (zero, messages, options.precision, options.rounds))
    rows = []
    for case, seconds in times.items():
        ratios = [f"{common.ratio(seconds, name, 'bare'):.2f}x" if name in seconds else "" for name in ("fmpt", "peer")]
        rows.append([*case.split(), common.spread(seconds["bare"]), *ratios])
    header = ["zero", "messages", "precision", "trained", "bare, ms", "fmpt", "peer"]
    common.publish("host_time", times, header, rows)


if __name__ == "__main__":
    main()
