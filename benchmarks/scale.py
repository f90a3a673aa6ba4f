"""A model, not a measurement, of each GPU's traffic and memory for large models: python -m benchmarks.scale"""

import argparse

import peft
import torch
import transformers

import fmpt
from benchmarks import common
from fmpt.report import size_text
from fmpt.sharding.comm.group import FEW

CARD = 80e9  # bytes
ROUND = 10_000  # tokens


def words(setting, names):
    return ", ".join(f"{name}={setting.keywords[name]!r}" for name in names if setting.keywords.get(name))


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


def llama_8b():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, use_cache=False)
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config)


def with_lora(model):
    with torch.device("meta"):
        return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))


def qlora():
    model = with_lora(llama_70b())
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
    fitting = [each for each in report.settings if each.total <= CARD and not each.host]
    fastest = {}
    for setting in fitting:
        zero = setting.keywords["zero"]
        sharding = {"level": zero} if isinstance(zero, int) else zero.settings
        if sharding.get("within") in (None, links["per_machine"]):
            fastest.setdefault((sharding["level"], sharding.get("within", "")), setting)
    rows = []
    for sharding, setting in fastest.items():
        layout = map(str, [*(setting.keywords.get(name, 1) for name in ("pp", "tp", "cp")), *sharding])
        layout = [*layout, words(setting, ("remat", "tile"))]
        rows.append([*layout, size_text(setting.total), size_text(setting.across), f"{setting.seconds:.1f}"])
    print(report)
    header = ["pp", "tp", "cp", "zero", "within", "recomputes", "a GPU holds", "leaves a machine", "seconds a step"]
    common.publish("cluster", rows, header, rows)


def longest(model, cards, short, long, **keywords):
    """Yield the longest row, without the host's memory if a `short` one fits so, and with it.

    Each comes with its cheapest setting, and the bytes on the host. Memory is taken to be linear between two lengths.
    A peak is the greatest of several linear terms, so that never promises too much.
    """

    def planned(length):
        ids = torch.zeros(1, length, dtype=torch.int64, device="meta")
        report = fmpt.plan(model, cards, CARD, {"input_ids": ids, "labels": ids}, **keywords)
        return {repr(setting.keywords): setting for setting in report.settings}

    shorter, longer = planned(short), planned(long)
    found = []
    for key, second in longer.items():
        first = shorter.get(key)
        if first and first.total <= CARD:
            assert second.total > CARD, f"{long:,} tokens fit"
            share = (CARD - first.total) / (second.total - first.total)
            length = int(short + share * (long - short)) // ROUND * ROUND
            host = first.host + (second.host - first.host) * (length - short) / (long - short)
            found.append((length, second, host))
    for choices in ([each for each in found if not each[2]], found):
        if choices:
            yield max(choices, key=lambda each: each[0])  # the first of equals, which is the cheapest


def long_rows():
    cases = [
        (1, "QLoRA", longest(with_lora(llama_8b()), 1, 50_000, 500_000, quantize="nf4")),
        (1, "all", longest(llama_8b(), 1, 50_000, 500_000)),
        (8, "all", longest(llama_8b(), 8, 200_000, 1_500_000)),
        (32, "all", longest(llama_8b(), 32, 200_000, 1_500_000)),
    ]
    rows = []
    for cards, trained, found in cases:
        for length, setting, host in found:
            settings = words(setting, ("zero", "tp", "cp", "remat", "tile", "offload"))
            rows.append([str(cards), trained, f"{length:,}", settings, size_text(round(host))])
        common.publish("longest_rows", rows, ["GPUs", "trained", "tokens", "settings", "host, for each GPU"], rows)


def qwen3_30b():
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48, "vocab_size": 151936}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
    config = transformers.Qwen3MoeConfig(**sizes, **heads, num_experts=128, num_experts_per_tok=8, use_cache=False)
    with torch.device("meta"):
        return transformers.Qwen3MoeForCausalLM(config)


def with_lora_on(stacks):
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"], target_parameters=stacks)
    with torch.device("meta"):
        return peft.get_peft_model(qwen3_30b(), config)


def mixture():
    """For each case, the fastest setting that fits. On several cards, with `ep` and without."""
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    links = {"per_machine": 8, "bandwidths": ("300GB/s", "400Gbit/s")}
    cases = [
        ("LoRA on attention, nf4", with_lora_on(None), 1, 24 * 2**30, {"quantize": "nf4"}),
        ("LoRA on experts too, nf4", with_lora_on(stacks), 1, 24 * 2**30, {"quantize": "nf4", "compact": True}),
        ("all parameters", qwen3_30b(), 8, CARD, links),
        ("all parameters, compact", qwen3_30b(), 8, CARD, links | {"compact": True}),
    ]
    ids, rows = torch.zeros(1, 4096, dtype=torch.int64), []
    for trained, model, cards, memory, keywords in cases:
        report = fmpt.plan(model, cards, memory, {"input_ids": ids, "labels": ids}, fuse=True, **keywords)
        fastest = {}
        for setting in report.settings:
            if setting.total <= memory:
                fastest.setdefault("ep" in setting.keywords, setting)
        for setting in fastest.values():
            chosen = words(setting, ("ep", "pp", "tp", "cp", "zero", "remat", "tile", "offload"))
            sizes = map(size_text, (setting.state, setting.total, setting.host))
            rows.append([str(cards), trained, chosen, *sizes, f"{setting.seconds:.2f}" if setting.seconds else ""])
    header = ["GPUs", "trained", "settings", "state and gradients", "peak", "host", "seconds a step"]
    common.publish("mixture", rows, header, rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (levels, qlora, cluster, long_rows, mixture)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    for name in parser.parse_args().parts:
        parts[name]()
