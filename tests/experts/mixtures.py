"""Tiny mixtures of experts: transformers', and the ways in which people write their own."""

import functools

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import nn

SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"num_hidden_layers": 2, "vocab_size": 97, "num_experts_per_tok": 2, "initializer_range": 0.1}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.1}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def of_family(family, **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    for name, weight in model.named_parameters():
        if "bias" in name:
            nn.init.normal_(weight, std=0.1)
    return model


def qwen(**changes):
    return of_family("qwen3_moe", **{"num_experts": 4, "moe_intermediate_size": 16} | changes)


def balanced():
    return qwen(**BALANCED)


def to_all_experts():
    """No rounding can change which experts a token goes to."""
    return qwen(num_experts_per_tok=4)


def shared():
    sizes = {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    return of_family("qwen2_moe", **sizes, **BALANCED)


def gpt_oss():
    """Its stacks are transposed, its gates alternate with its features, and it has biases."""
    return of_family("gpt_oss", num_local_experts=4, sliding_window=8, **BALANCED)


def dbrx():
    """Its experts' matrices lie end to end."""
    attention = {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}
    experts = {"hidden_size": 32, "ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2}
    sizes = {"d_model": 32, "n_heads": 4, "n_layers": 1, "vocab_size": 97, "initializer_range": 0.1}
    return transformers.DbrxForCausalLM(transformers.DbrxConfig(**sizes, attn_config=attention, ffn_config=experts))


def with_lora(model, targets=STACKS, **options):
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj"], target_parameters=targets, **options)
    model = peft.get_peft_model(model, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight, std=0.05)
    return model


def lora(make=qwen):
    return functools.partial(_adapted, make)


def _adapted(make):
    return with_lora(make())


def rounded(model):
    """Round the frozen linear weights and experts as bitsandbytes does. Rounding them again changes nothing."""
    import bitsandbytes.functional as bnb  # which the simulated device cannot load

    for name, weight in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        is_linear = isinstance(module, nn.Linear) and weight.ndim == 2 and "lm_head" not in name
        if not weight.requires_grad and (is_linear or weight.ndim == 3):
            codes, scales = bnb.quantize_4bit(weight.data.flatten(), blocksize=64, quant_type="nf4")
            weight.data.copy_(bnb.dequantize_4bit(codes, scales).view_as(weight))
    return model


def qlora(make=qwen):
    return lambda: rounded(with_lora(make()))


class Moe(nn.Module):
    """A router and four stacked experts. Subclasses differ in how they multiply."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 4)
        self.build()

    def build(self):
        self.up = nn.Parameter(torch.randn(4, 8, 16) / 3)
        self.down = nn.Parameter(torch.randn(4, 8, 16) / 4)
        self.bias = nn.Parameter(torch.randn(4, 8))

    def forward(self, x):
        scales, choices = self.router(x).softmax(-1).topk(2)
        return x + self.mix(x, choices, scales)

    def mix(self, x, choices, scales):
        out = torch.zeros_like(x)
        for expert in choices.unique().tolist():
            rows, slots = torch.where(choices == expert)
            out = out.index_add(0, rows, (self.expert(expert, x[rows]) * scales[rows, slots, None]).to(out.dtype))
        return out

    def expert(self, number, x):
        return F.linear((x @ self.up[number]).tanh(), self.down[number], self.bias[number])


class ListedMoe(Moe):
    def build(self):
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)) for _ in range(4))

    def expert(self, number, x):
        return self.experts[number](x)


class GroupedMoe(Moe):
    def mix(self, x, choices, scales):
        order = choices.flatten().argsort()
        ends = choices.flatten().bincount(minlength=4).cumsum(0).int()
        inner = F.grouped_mm(x[order // 2].to(self.up.dtype), self.up, offs=ends).tanh()
        rows = F.grouped_mm(inner, self.down.mT, offs=ends) * scales.flatten()[order, None]
        return torch.zeros_like(x).index_add(0, order // 2, rows.to(x.dtype))


class BatchedMoe(Moe):
    def mix(self, x, choices, scales):
        by_expert = torch.bmm(torch.bmm(x.expand(4, -1, -1), self.up).tanh(), self.down.transpose(1, 2))
        return (by_expert * scales.new_zeros(len(x), 4).scatter(1, choices, scales).T[..., None]).sum(0)


class EinsumMoe(Moe):
    def mix(self, x, choices, scales):
        inner = torch.einsum("ti,eio->teo", x, self.up).tanh()
        outputs = torch.einsum("eio, teo -> eti", self.down, inner) + torch.baddbmm(
            x, inner.transpose(0, 1), self.down.mT
        )
        outputs = outputs + (x @ self.up)[..., :8] + torch.einsum("ti,io->ot", x, self.up[3]).T[:, 8:]
        return (outputs * scales.new_zeros(len(x), 4).scatter(1, choices, scales).T[..., None]).sum(0)


class BareMoe(Moe):
    def build(self):
        self.experts = nn.ParameterList(torch.randn(8, 8) / 3 for _ in range(4))

    def expert(self, number, x):
        return torch.addmm(x, x, self.experts[number])


class CopyingMoe(Moe):
    """It reads one expert's matrix, and changes the gradient of a view of the other stack."""

    def expert(self, number, x):
        down = self.down.view(4, 8, 16)
        if down.grad_fn is not None:
            down.register_hook(lambda grad: grad / 4)
        return F.linear((x @ self.up[number].clone()).tanh(), down[number])


class IndexedMoe(Moe):
    """No product of this can be sent to an expert."""

    def mix(self, x, choices, scales):
        inner = torch.einsum("ti,tkio->tko", x, self.up[choices]).tanh()
        return torch.einsum("tko,tkio,tk->ti", inner, self.down[choices], scales)


def own(kind):
    return lambda: nn.Sequential(nn.Linear(6, 8), kind(), kind(), nn.Linear(8, 3))
