"""Text and models for the examples."""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def read_text(path=None):
    """A file's text in UTF-8 or UTF-16; by default, the reference pages that come with Python."""
    if path is None:
        return "\n".join(topics.values())
    try:
        data = Path(path).read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8.")


def rows_of(ids, length):
    ids = torch.as_tensor(ids, dtype=torch.int64)
    return ids[: len(ids) // length * length].view(-1, length)


def byte_batches(count, rows, length, seed=0, part=slice(None)):
    """Batches of Python's reference pages, one token a byte."""
    text = rows_of(list(read_text().encode()[part]), length)
    picks = torch.randint(len(text), (count, rows), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": text[pick], "labels": text[pick]} for pick in picks]


def small_gpt2(length=64, width=64, layers=2, dropout=0.1):
    sizes = {"vocab_size": 256, "n_positions": length, "n_embd": width, "n_layer": layers, "n_head": 4}
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    config = transformers.GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0, use_cache=False)
    return transformers.GPT2LMHeadModel(config)


def loss_fn(model, batch):
    return model(**batch).loss
