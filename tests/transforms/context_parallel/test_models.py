"""`cp` gives the plain result on unmodified models, and splits what it says that it splits."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests import models
from tests.oracle import obeys_law
from tests.programs import thinned
from tests.ranks import on

WORDS = models.VOCABULARY


def full(length=13, rows=2):
    ids = torch.randint(3, WORDS, (2, rows, length), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": each, "labels": each} for each in ids]


def padded(length=13):
    return models.text(2, 3, length)


def packed():
    positions = torch.cat([torch.arange(count) for count in (5, 2, 7)])[None]
    return [batch | {"position_ids": positions, "use_cache": False} for batch in full(14, 1)]


def checkpointing(model, **options):
    model.gradient_checkpointing_enable(options)
    return model


def with_sinks():
    model = models.llama("GptOss", num_local_experts=4, sliding_window=4, experts_implementation="eager")
    for layer in model.model.layers:
        nn.init.normal_(layer.self_attn.sinks)
    return model


def bert():
    sizes = {"hidden_size": 24, "num_attention_heads": 3, "intermediate_size": 40, "num_hidden_layers": 2}
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=WORDS, **sizes, **rates))


def seq2seq(family, **sizes):
    config = getattr(transformers, f"{family}Config")(vocab_size=WORDS, d_model=16, decoder_start_token_id=0, **sizes)
    return getattr(transformers, f"{family}ForConditionalGeneration")(config)


def translations():
    return [batch | {"labels": batch["input_ids"][:, :8].contiguous()} for batch in padded()]


class Block(nn.Module):
    """As people write one: with its own table of positions, its own mask, or a recurrent layer."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.qkv, self.out = nn.Linear(12, 36), nn.Linear(12, 12)
        self.mlp = nn.Sequential(nn.LayerNorm(12), nn.Linear(12, 20), nn.GELU(), nn.Linear(20, 12))
        self.recurrent = nn.GRU(12, 12, batch_first=True)
        self.register_buffer("angles", torch.arange(99)[:, None] * torch.tensor([1, 0.1, 1, 0.1]))

    def forward(self, x):
        x = x + (checkpoint(self.mix, x, use_reentrant=False) if self.kind == "checkpointed" else self.mix(x))
        return x + self.mlp(x)

    def mix(self, x):
        if self.kind == "recurrent":
            return self.recurrent(x)[0]
        length = x.shape[1]
        q, k, v = self.qkv(x).unflatten(-1, (3, 3, 4)).permute(2, 0, 3, 1, 4)
        if self.kind == "own positions":
            q = q * torch.arange(length, device=x.device).cos()[:, None]
        if self.kind == "a rotary table":
            cos, sin = self.angles[:length].cos(), self.angles[:length].sin()
            q, k = (each * cos + torch.cat([-each[..., 2:], each[..., :2]], -1) * sin for each in (q, k))
        if self.kind == "views and norms":
            mixed = F.scaled_dot_product_attention(q.contiguous(), k, v, is_causal=True).view(-1, length, 4)
            mixed = (mixed / mixed.norm(dim=-1, keepdim=True)).view(q.shape)
        elif self.kind == "by hand":
            mixed = (q @ k.mT).tril().softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class ByHand(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.table, self.head = nn.Embedding(WORDS, 12), nn.Linear(12, WORDS)
        self.blocks = nn.ModuleList(Block(kind) for _ in range(2))

    def forward(self, input_ids, labels):
        x = self.table(input_ids)
        for block in self.blocks:
            x = block(x)
        loss = F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return transformers.modeling_outputs.CausalLMOutput(loss=loss)


llama = functools.partial(functools.partial, models.llama)
EVERY = "every block"
CASES = {
    "causal": (llama(), full, EVERY),
    "padded": (llama(), padded, EVERY),
    "packed": (llama(), packed, EVERY),
    "as wide as it is long": (llama(), lambda: full(32, 1) + full(8, 8), EVERY),
    "a window": (llama("Mistral", sliding_window=4), padded, EVERY),
    "one key head": (llama(num_key_value_heads=1), full, EVERY),
    "one head": (llama(num_attention_heads=1, num_key_value_heads=1), full, EVERY),
    "heads left over": (llama(hidden_size=30, num_attention_heads=5, num_key_value_heads=1), full, EVERY),
    "heads left over, padded": (llama(hidden_size=30, num_attention_heads=5, num_key_value_heads=5), padded, EVERY),
    "a soft cap": (llama("Gemma2", attn_logit_softcapping=0.01, attn_implementation="eager"), padded, EVERY),
    "sinks": (with_sinks, padded, EVERY),
    "experts": (llama("Mixtral", num_local_experts=4, experts_implementation="eager"), full, EVERY),
    "checkpointing": (lambda: checkpointing(models.llama(), use_reentrant=False), padded, EVERY),
    "reentrant checkpointing": (lambda: checkpointing(models.llama(), use_reentrant=True), full, EVERY),
    "gpt2": (models.gpt2, padded, EVERY),
    "not causal": (bert, padded, EVERY),
    "a learnt bias, and another sequence": (
        lambda: seq2seq("T5", d_kv=4, d_ff=20, num_layers=2, num_heads=4, dropout_rate=0.0, use_cache=False),
        translations,
        "row: encoder.block.0, decoder.block.0",
    ),
    "written by hand": (lambda: ByHand("plain"), full, EVERY),
    "a checkpointed part": (lambda: ByHand("checkpointed"), full, EVERY),
    "its own positions": (lambda: ByHand("own positions"), full, "out, mlp"),
    "a rotary table": (lambda: ByHand("a rotary table"), full, "out, mlp"),
    "views and norms": (lambda: ByHand("views and norms"), full, EVERY),
    "its own attention": (lambda: ByHand("by hand"), full, "qkv, out, mlp"),
    "recurrent": (lambda: ByHand("recurrent"), full, ": mlp"),
}


def obeys(name, size, **keywords):
    make, batches, said = CASES[name]
    step, _ = obeys_law(make, models.own_loss, batches(), cp=size, **keywords)
    assert said in repr(step), repr(step)


@pytest.mark.parametrize("name", CASES)
def test_the_law_on_two_ranks(name):
    on(2, obeys, name, 2)


@pytest.mark.parametrize("name", thinned(CASES, 4))
def test_the_law_on_three_ranks_with_recomputation_and_a_fused_head(name):
    on(3, obeys, name, 3, remat=True, fuse=True, zero=3)


@pytest.mark.parametrize("length", [1, 3, 4, 5, 9])
def test_rows_of_any_length(length):
    def run():
        make = llama(num_attention_heads=1, num_key_value_heads=1)
        obeys_law(make, lambda model, batch: model(**batch).logits.square().mean(), full(length), cp=2)

    on(2, run)
