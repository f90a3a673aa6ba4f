"""A model, not a measurement, of each GPU's traffic and memory for large Llamas: python -m benchmarks.scale"""

import peft
import torch
import transformers

import fmpt
from benchmarks import common
from fmpt.report import size_text
from fmpt.sharding.comm.group import FEW


def sent(zero, ranks, accum):
    """Bytes that one rank sends for each parameter in a step under amp. The tests compare this with counted bytes."""
    if zero == 0 and ranks == 2:
        return 2 if accum == 1 else 4
    reductions = accum if zero > 1 else 1
    width = 2 if reductions == accum and ranks <= FEW else 4
    gathers = [4, 2, 2, 4 * accum][zero]
    return (reductions * width + gathers) * (ranks - 1) / ranks


def llama_70b():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 32000}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8, use_cache=False)
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config)


def qlora():
    with torch.device("meta"):
        model = peft.get_peft_model(llama_70b(), peft.LoraConfig(r=16, target_modules="all-linear"))
    ids = torch.zeros(1, 1024, dtype=torch.int64)
    print(fmpt.plan(model, 2, "24GiB", {"input_ids": ids, "labels": ids}, quantize="nf4", fuse=True, compact=True))


def levels():
    with torch.device("meta"):
        model = common.llama(4096, 32, 32000)
    count, rows = sum(weight.numel() for weight in model.parameters()), []
    for ranks in (8, 64, 1024):
        for zero, setting in enumerate(fmpt.plan(model, ranks).settings[:4]):
            sizes = [count * sent(zero, ranks, 1), count * sent(zero, ranks, 4), setting.state, setting.in_flight]
            rows.append([str(ranks), str(zero), *map(size_text, sizes)])
    common.publish("scale", rows, ["GPUs", "zero", "sent a step, accum 1", "accum 4", "state", "in flight"], rows)


def cluster():
    """Each GPU has 4 microbatches of 4,096 tokens a step."""
    ids = torch.zeros(1, 4096, dtype=torch.int64)
    links = {"per_machine": 8, "bandwidths": ("300GB/s", "400Gbit/s"), "accum": 4}
    report = fmpt.plan(llama_70b(), 1024, "80GB", {"input_ids": ids, "labels": ids}, fuse=True, **links)
    fitting = [each for each in report.settings if each.total <= 80e9 and not each.keywords["offload"]]
    fastest = {}
    for setting in fitting:
        zero = setting.keywords["zero"]
        sharding = {"level": zero} if isinstance(zero, int) else zero.settings
        if sharding.get("within") in (None, links["per_machine"]):
            fastest.setdefault((sharding["level"], sharding.get("within", "")), setting)
    rows = []
    for sharding, setting in fastest.items():
        layout = map(str, [setting.keywords.get("pp", 1), *sharding, setting.keywords["remat"]])
        rows.append([*layout, size_text(setting.total), size_text(setting.across), f"{setting.seconds:.1f}"])
    print(report)
    header = ["pp", "zero", "within", "remat", "a GPU holds", "leaves a machine", "seconds a step"]
    common.publish("cluster", rows, header, rows)


if __name__ == "__main__":
    levels()
    qlora()
    cluster()
