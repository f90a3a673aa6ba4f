"""What all benchmarks share: models, interleaved timing, peak memory, and the results' files."""

import glob
import json
import os
import platform
import re
import statistics
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from fmpt.report import Report
from fmpt.sharding.comm.devices import compute_device

RESULTS = Path(os.environ.get("FMPT_RESULTS", "runs/benchmarks"))
SMALL = bool(os.environ.get("FMPT_SMALL"))  # tiny sizes, to try a benchmark itself
warnings.simplefilter("ignore", FutureWarning)  # of the collectives that peers call
transformers.logging.set_verbosity_error()


def gpt2(width=384, layers=6, vocabulary=4096, **more):
    quiet = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0) | {"bos_token_id": 0, "eos_token_id": 0}
    sizes = {"n_embd": width, "n_layer": layers, "n_head": max(width // 64, 1), "vocab_size": vocabulary}
    positions = 128 if 64 < width <= 384 else 1024
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, **quiet, **more, n_positions=positions, use_cache=False)
    )


def llama(width=384, layers=6, vocabulary=4096):
    sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3 // 64 * 64, "num_hidden_layers": layers}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 64}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, **heads, vocab_size=vocabulary, use_cache=False)
    )


def qwen2():
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 8, "vocab_size": 65536}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    return transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**sizes, **heads, use_cache=False))


MODELS = {
    "distilgpt2": lambda: gpt2(768, 6, 50257, activation_function="gelu_pytorch_tanh"),
    "qwen2": qwen2,
    "gpt2": gpt2,
    "gpt2-fused-gelu": lambda: gpt2(activation_function="gelu_pytorch_tanh"),  # gives peers what fmpt does by itself
    "llama": llama,
    "llama-deep": lambda: llama(768, 16, 4096),
    "gpt2-124m": lambda: gpt2(768, 12, 50257),
    "gpt2-88m": lambda: gpt2(768, 12, 4096),
    "gpt2-500m": lambda: gpt2(1280, 24, 24000),
    "llama-400m": lambda: llama(1280, 16, 32000),
    "llama-1b": lambda: llama(2048, 18, 32000),
}


def build(name):
    torch.manual_seed(0)
    return (gpt2(32, 4) if SMALL else MODELS[name]()).train()


def tokens(rows, length, seed=0):
    ids = torch.randint(4096, (rows, length), generator=torch.Generator().manual_seed(seed * 1000 + rank()))
    return ids.to(compute_device())


def loss_fn(model, batch):
    if isinstance(batch, torch.Tensor):
        batch = {"input_ids": batch, "labels": batch}
    return model(**batch).loss


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def settle():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.barrier()


def share_fmpts_scheduling():
    """fmpt stops its gloo threads from preempting, which lowers latency. Peers get the same."""
    for task in glob.glob("/proc/self/task/*"):
        if "gloo" in Path(task, "comm").read_text():
            os.sched_setscheduler(int(Path(task).name), os.SCHED_BATCH, os.sched_param(0))


def interleaved(runs, rounds, repeats, clock=time.perf_counter):
    """Seconds a call for each of `runs`: the median and quartiles over rounds in which all take turns."""
    times = {name: [] for name in runs}
    for turn in range(rounds):
        for name in list(runs)[:: 1 if turn % 2 else -1]:
            if repeats > 1 or not turn:
                runs[name]()  # warms up, and brings a short run's data back into the caches
            settle()
            start = clock()
            for _ in range(repeats):
                runs[name]()
            settle()
            times[name].append((clock() - start) / repeats)
    return {
        name: {**dict(zip(["low", "median", "high"], statistics.quantiles(each), strict=True)), "rounds": each}
        for name, each in times.items()
    }


def ratio(seconds, slow, fast):
    """The median of each round's ratio, which a machine that changes speed between rounds does not disturb."""
    return statistics.median(a / b for a, b in zip(seconds[slow]["rounds"], seconds[fast]["rounds"], strict=True))


def check_losses(runs, ids):
    """Over three steps on one batch the loss must fall alike, whoever trains."""
    losses = {
        name: torch.stack([train(ids) for _ in range(3)]).float().to(compute_device()) for name, train in runs.items()
    }
    for curve in losses.values():
        dist.all_reduce(curve)
        assert (curve - losses["fmpt"]).abs().max() < 0.1 * (curve[0] - curve[-1]), losses


def spread(seconds, unit=1e-3):
    return f"{seconds['median'] / unit:.1f} ({seconds['low'] / unit:.1f}-{seconds['high'] / unit:.1f})"


def memory_now(peak=False):
    """Bytes that this process holds, or has held at most since `reset_peak`: on the GPU if there is one."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() if peak else torch.cuda.memory_allocated()
    return 1024 * int(re.search(rf"{'VmHWM' if peak else 'VmRSS'}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def reset_peak():
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


def publish(name, data, header, rows):
    """Print a table, and write it and the data under RESULTS."""
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else cpu[1] if cpu else platform.machine()
    hardware = f"{device}, {os.cpu_count()} cores, torch {torch.__version__}"
    print(Report(f"{name} on {hardware}", header, rows))
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps({"hardware": hardware, "results": data}, indent=1))
    (RESULTS / f"{name}.md").write_text(
        "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
    )
