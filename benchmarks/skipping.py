"""Rows that begin alike, with no keyword, beside the stock loop: python -m benchmarks.skipping"""

import argparse
import copy
import functools
import itertools

import torch
import transformers

import fmpt
from benchmarks import common
from fmpt.sharding.comm.devices import compute_device
from fmpt.transforms.amp.cpu import has_units

ROWS, MICROBATCHES = 16, 2
VOCABULARY = 512 if common.SMALL else 32768
ADAMW = {"lr": 1e-4, "weight_decay": 0.01}


def qwen2(width=64 if common.SMALL else 512, layers=2 if common.SMALL else 8):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(**sizes, **heads, vocab_size=VOCABULARY, tie_word_embeddings=True)
    return transformers.Qwen2ForCausalLM(config).train()


def text(generator, median, sigma=0.0):
    """So many random tokens, or a log-normal number of them from 8 to 256."""
    length = (median * (sigma * torch.randn((), generator=generator)).exp()).clamp(8, 256)
    return torch.randint(2, VOCABULARY, (int(length),), generator=generator)


def answered(generator, prompts, median):
    found = [text(generator, median, 0.5) for _ in range(prompts)]
    return [(prompt, text(generator, 48, 0.5)) for prompt in found for _ in range(ROWS // prompts)]


def questions(generator, system):
    start = text(generator, 128)[:system]
    return [(torch.cat([start, text(generator, 32, 0.7)]), text(generator, 48, 0.7)) for _ in range(ROWS)]


def full(generator):
    return [(text(generator, 8)[:1], text(generator, 127)) for _ in range(ROWS)]


WORKLOADS = {
    "groups": functools.partial(answered, prompts=2, median=192),
    "pairs": functools.partial(answered, prompts=8, median=128),
    "system": functools.partial(questions, system=128),
    "ragged": functools.partial(questions, system=0),
    "nothing to skip": full,
}


def microbatches(examples):
    """Each is padded to its own longest row, and only answers have labels."""
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    pieces = []
    for start in range(0, ROWS, ROWS // MICROBATCHES):
        some = examples[start : start + ROWS // MICROBATCHES]
        ids = pad([torch.cat(example) for example in some])
        labels = pad([torch.cat([prompt * 0 - 100, answer]) for prompt, answer in some], padding_value=-100)
        pieces.append({"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels})
    return pieces


def stock(model, amp):
    model = copy.deepcopy(model).to(compute_device())
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)

    def train(pieces):
        count = sum((piece["labels"] != -100).sum() for piece in pieces)
        total = 0
        for piece in pieces:
            piece = {key: leaf.to(model.device) for key, leaf in piece.items()}
            with torch.autocast(model.device.type, torch.bfloat16, enabled=bool(amp)):
                loss = model(**piece, num_items_in_batch=count, use_cache=False).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total

    return train


def ours(model, amp, **keywords):
    step = fmpt.build_step(
        common.loss_fn, optimizer=fmpt.optim.adamw(**ADAMW), amp=amp, clip=1, donate=True, **keywords
    )
    state = step.init(model)

    def train(pieces):
        nonlocal state
        state, metrics = step(state, fmpt.Microbatches(pieces))
        return metrics.loss

    return train


def activations(train, pieces):
    """Bytes that one step holds at its peak beyond what lies between steps, by torch's own account."""
    if torch.cuda.is_available():
        before = common.memory_now()
        common.reset_peak()
        train(pieces)
        return common.memory_now(peak=True) - before
    with torch.profiler.profile(profile_memory=True) as profile:
        train(pieces)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def measure(workload, rounds, amp):
    model = qwen2()
    runs = {"stock loop": stock(model, amp), "fmpt": ours(model, amp)}
    if workload == "nothing to skip":
        runs["fmpt, both off"] = ours(model, amp, fuse=False, unpad=False)
        runs["fmpt, unpad off"] = ours(model, amp, unpad=False)
    generator = torch.Generator().manual_seed(0)
    first, *batches = [microbatches(WORKLOADS[workload](generator)) for _ in range(rounds + 1)]
    losses = {name: torch.stack([train(first).cpu() for _ in range(2)]) for name, train in runs.items()}
    for curve in losses.values():
        torch.testing.assert_close(curve, losses["stock loop"], rtol=1e-2 if amp else 1e-4, atol=0)

    def in_turn(train):
        queue = iter([first, *batches])  # `interleaved` warms up with the first
        return lambda: train(next(queue))

    seconds = common.interleaved({name: in_turn(train) for name, train in runs.items()}, rounds, 1)
    peaks = {name: activations(train, first) for name, train in runs.items()}
    rows = []
    for name in runs:
        speed = sum(seconds["stock loop"]["rounds"]) / sum(seconds[name]["rounds"])
        memory = f"{peaks[name] / 2**20:.0f} ({peaks[name] / peaks['stock loop']:.2f})"
        rows.append([workload, name, common.spread(seconds[name]), f"{speed:.2f}x", memory])
    return rows


def usual_amp():
    return "bf16" if torch.cuda.is_available() or has_units(torch.bfloat16) else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    rows = [row for workload in options.workloads for row in measure(workload, options.rounds, usual_amp())]
    header = ["workload", "trainer", "ms", "speed", "MiB a step adds"]
    common.publish("skipping", {"amp": usual_amp(), "rows": rows}, header, rows)


if __name__ == "__main__":
    main()
