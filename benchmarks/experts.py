"""A mixture of experts on two ranks: its state in 4 bits, its traffic and its speed: python -m benchmarks.experts"""

import argparse
import functools
import tempfile

import peft
import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

import fmpt
from benchmarks import common, trainers
from benchmarks.slow_link import on_the_wire
from fmpt.report import size_text

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
THEIRS = "transformers, ep_size=2"


def mixture():
    width, experts = (64, 4) if common.SMALL else (256, 32)
    sizes = {"hidden_size": width, "moe_intermediate_size": width, "num_hidden_layers": 4, "vocab_size": 4096}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": width // 4}
    config = transformers.Qwen3MoeConfig(**sizes, **heads, num_experts=experts, num_experts_per_tok=2, use_cache=False)
    torch.manual_seed(0)
    return transformers.Qwen3MoeForCausalLM(config).train()


def state_bytes(stacks, **keywords):
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], target_parameters=stacks)
    state = fmpt.build_step(common.loss_fn, amp="bf16", **keywords).init(peft.get_peft_model(mixture(), config))
    return sum(fmpt.memory(state).bytes.values())


def sizes():
    for name, stacks in {"attention": None, "attention and experts": STACKS}.items():
        full, small = state_bytes(stacks), state_bytes(stacks, quantize="nf4")
        yield [f"state, LoRA on {name}", f"nf4: {size_text(small)}", f"bf16: {size_text(full)}", f"{small / full:.2f}"]


def traffic(ids):
    sent = []
    for keywords in ({"ep": 2}, {"zero": 3}):
        train = trainers.ours(mixture(), 1, **keywords)
        train(ids), train(ids)
        sent.append(int(on_the_wire(functools.partial(train, ids)).max()))
    return [
        "bytes that a rank sends",
        f"ep=2: {size_text(sent[0])}",
        f"zero=3: {size_text(sent[1])}",
        f"{sent[0] / sent[1]:.2f}",
    ]


def their_expert_parallelism(folder, amp):
    """Each rank has its own rows and half of the experts, and FSDP2 shards the rest."""
    config = DistributedConfig(fsdp_size=2, ep_size=2, fsdp_mixed_precision=bool(amp))
    model = transformers.Qwen3MoeForCausalLM.from_pretrained(folder, distributed_config=config, dtype=torch.float32)
    by_mesh = {}
    for weight in model.train().parameters():
        by_mesh.setdefault(weight.device_mesh, []).append(weight)
    optimizers = [torch.optim.AdamW(weights, **trainers.ADAMW, fused=True) for weights in by_mesh.values()]
    scope = trainers.products(amp)

    def train(ids):
        with scope:
            loss = common.loss_fn(model, ids)
            loss.backward()
        norms = [torch.nn.utils.get_total_norm([each.grad for each in weights]) for weights in by_mesh.values()]
        norm = torch.stack([each.full_tensor() for each in norms]).norm()
        for optimizer, weights in zip(optimizers, by_mesh.values(), strict=True):
            torch._foreach_mul_([each.grad.to_local() for each in weights], (1 / (norm + 1e-6)).clamp(max=1))
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return train


def speed(folder, ids, amp, rounds):
    runs = {
        "fmpt": trainers.ours(mixture(), 1, amp, ep=2),
        "FSDP2": trainers.fsdp2(mixture(), 1, amp, zero=2),
        THEIRS: their_expert_parallelism(folder, amp),
    }
    common.share_fmpts_scheduling()
    common.check_losses(runs, ids)
    seconds = common.interleaved({name: functools.partial(train, ids) for name, train in runs.items()}, rounds, 3)
    for peer in list(runs)[1:]:
        times = [f"ep=2: {common.spread(seconds['fmpt'])}", f"{peer}: {common.spread(seconds[peer])}"]
        yield [f"ms a step, {ids.numel()} tokens a rank", *times, f"{common.ratio(seconds, peer, 'fmpt'):.2f}x as fast"]


def measure(folder, amp, rounds):
    if dist.get_rank() == 0:
        mixture().save_pretrained(folder)
    dist.barrier()
    rows = [*sizes(), traffic(common.tokens(4, 64))]
    for shape in [(4, 64)] if common.SMALL else [(4, 64), (16, 256)]:
        rows += speed(folder, common.tokens(*shape), amp, rounds)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default="bf16")
    options = parser.parse_args()
    amp = None if options.dtype == "fp32" else options.dtype
    with tempfile.TemporaryDirectory() as folder:
        rows = fmpt.launch(functools.partial(measure, folder, amp, options.rounds), 2)
    common.publish("experts", rows, ["case", "fmpt", "beside", "ratio"], rows)


if __name__ == "__main__":
    main()
