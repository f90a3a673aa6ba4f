"""Text and models for the examples."""

import json
import random
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def read_text(path=None):
    """Read a UTF-8 or UTF-16 file, or by default the reference pages that come with Python."""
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


def sentences(text, tokenizer, longest):
    """Tokenize each sentence into a row. A long one is split into several rows."""
    rows = []
    for ids in tokenizer(re.split(r"(?<=[.!?]) ", " ".join(text.split())))["input_ids"]:
        rows += [ids[start : start + longest] for start in range(0, len(ids) - 1, longest)]
    return rows


def padded(rows):
    """Pad rows into one batch. The padding's labels are -100, which the loss ignores."""
    labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != -100).long(), "labels": labels}


def about_exceptions(tokenizer, rows=16):
    """Make training, validation and test batches that label a sentence as being about exceptions or strings."""
    about = {"exceptions", "raise", "try", "assert"}, {"string-methods", "formatstrings"}
    examples = []
    for label, names in zip((1, 0), about, strict=True):
        found = re.split(r"(?<=[.!?]) ", " ".join(" ".join(topics[name] for name in sorted(names)).split()))
        examples += [(sentence, label) for sentence in list(dict.fromkeys(found))[:96]]
    random.Random(0).shuffle(examples)
    batches = []
    for start in range(0, len(examples), rows):
        texts, labels = zip(*examples[start : start + rows], strict=True)
        tokens = tokenizer(texts, padding=True, truncation=True, max_length=24, return_tensors="pt")
        batches.append({**tokens, "labels": torch.tensor(labels)})
    return batches[4:], batches[:2], batches[2:4]


def byte_batches(count, rows, length, seed=0, part=slice(None)):
    """Make batches from Python's reference pages, with one token per byte."""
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
