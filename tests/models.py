"""Tiny models and batches."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

VOCABULARY = 67  # divides by nothing


def gpt2(dropout=0.0, **changes):
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16, "vocab_size": VOCABULARY} | changes
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    config = transformers.GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def llama(family="Llama", **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 32}
    config = getattr(transformers, f"{family}Config")(**sizes | changes, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    return getattr(transformers, f"{family}ForCausalLM")(config)


def text(count=3, rows=11, length=12):
    """Padded batches whose rows have unequal numbers of tokens."""
    generator, batches = torch.Generator().manual_seed(1), []
    for _ in range(count):
        ids = torch.randint(3, VOCABULARY, (rows, length), generator=generator)
        mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1), generator=generator)
        batches.append({"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)})
    return batches


def own_loss(model, batch):
    return model(**batch).loss


def mlp(*between, width=16):
    return nn.Sequential(
        nn.Linear(6, width), *between, nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3)
    )


def points(count=3, rows=10, seed=2):
    generator = torch.Generator().manual_seed(seed)
    xs = [torch.randn(rows, 6, generator=generator) for _ in range(count)]
    return [{"x": x, "y": x[:, :3].sin() + 0.5} for x in xs]


def mse(model, batch):
    return F.mse_loss(model(batch["x"]), batch["y"])


def poisoned(batch, row=-1):
    x = batch["x"].clone()
    x[row, 0] = float("nan")
    return {**batch, "x": x}
