"""The README's line on real text, beside plain fp32 PyTorch: python -m benchmarks.demo

It fine-tunes distilgpt2 on two ranks. Where that cannot be had, it trains the same architecture on the text's bytes.
"""

import argparse
import time
from pydoc_data.topics import topics

import torch
import transformers

import fmpt
from benchmarks import common
from fmpt.ops import kernels

NAME, RATE = "distilbert/distilgpt2", 1e-4
NO_DROPOUT = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)


def model_and_text():
    text = " ".join(topics["specialnames"].split())
    torch.manual_seed(0)
    if common.SMALL:
        return "a tiny GPT-2", common.gpt2(32, 1, 256), list(text.encode())
    try:
        ids = transformers.AutoTokenizer.from_pretrained(NAME)(text)["input_ids"]
        return NAME, transformers.AutoModelForCausalLM.from_pretrained(NAME, **NO_DROPOUT).train(), ids
    except OSError:
        return f"a GPT-2 from scratch, as {NAME} is not at hand", common.gpt2(768, 6, 50257), list(text.encode())


def train(steps, length):
    name, model, ids = model_and_text()
    held_out, *batches = torch.tensor(ids[: (steps + 1) * 10 * length]).view(-1, 10, length)
    step = fmpt.build_step(common.loss_fn, amp="fp16", zero=2, accum=5, optimizer=fmpt.optim.adamw(RATE))
    state, applied = step.init(model), []
    losses = [float(step.evaluate(state, step.shard(held_out)).loss)]
    for batch in batches:
        state, metrics = step(state, step.shard(batch))
        if not metrics.skipped:
            applied.append(batch)
            losses.append(float(step.evaluate(state, step.shard(held_out)).loss))
    device = state.step.device
    return f"{name}, through {kernels(device).__name__} on {device}", held_out, applied, losses


def plain(held_out, batches):
    model = model_and_text()[1]
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    losses = [common.loss_fn(model, held_out).item()]
    for batch in batches:
        optimizer.zero_grad()
        common.loss_fn(model, batch).backward()
        optimizer.step()
        losses.append(common.loss_fn(model, held_out).item())
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4 if common.SMALL else 12)
    parser.add_argument("--length", type=int, default=48, help="of a row; a step has ten")
    options = parser.parse_args()

    start = time.perf_counter()
    what, held_out, applied, losses = fmpt.launch(train, 2, (options.steps, options.length))
    print(f"{what}: {len(applied)} of {options.steps} steps applied, in {time.perf_counter() - start:.0f} s")
    want = plain(held_out, applied)
    rows = [[str(at), f"{ours:.4f}", f"{want[at]:.4f}"] for at, ours in enumerate(losses)]
    common.publish("demo", [losses, want], ["updates", "held-out loss", "plain fp32 PyTorch"], rows)
    assert losses[-1] < losses[0], "the loss did not fall"
    torch.testing.assert_close(losses, want, rtol=5e-3, atol=0)


if __name__ == "__main__":
    main()
