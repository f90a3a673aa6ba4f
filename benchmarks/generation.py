"""The time to generate at ZeRO level 3, beside that of a plain model on each rank: python -m benchmarks.generation"""

import argparse
import contextlib
import copy
from unittest import mock

import torch

import fmpt
from benchmarks import common
from fmpt.sharding.collectives import rereads
from fmpt.sharding.comm.devices import compute_device

ROWS, PROMPT, NEW = 8, 16, 48


def generate(model, prompts):
    lengths = {"min_new_tokens": NEW, "max_new_tokens": NEW}
    return model.generate(prompts, attention_mask=torch.ones_like(prompts), use_cache=True, pad_token_id=0, **lengths)


def measure(name, rounds, has_room):
    """A row of the table."""
    model = common.build(name)
    state = fmpt.build_step(common.loss_fn, zero=3).init(model)
    plain = copy.deepcopy(model).to(compute_device()).eval()
    prompts = common.tokens(ROWS, PROMPT)

    attached = fmpt.attach(model.eval(), zero=3)
    runs = {
        "plain": lambda: generate(plain, prompts),
        "apply": lambda: fmpt.apply(state, generate, prompts),
        "attached": lambda: attached.apply(generate, model, prompts),
    }
    with contextlib.nullcontext() if has_room else mock.patch.object(rereads, "free_memory", return_value=0):
        assert torch.equal(runs["apply"](), runs["plain"]())
        seconds = common.interleaved(runs, rounds, 1)
    ratios = [f"{common.ratio(seconds, run, 'plain'):.2f}x" for run in ("apply", "attached")]
    return [name, common.spread(seconds["plain"]), *ratios]


def measure_all(models, rounds, has_room):
    return [measure(name, rounds, has_room) for name in models]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["gpt2", "llama"], choices=common.MODELS)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--without-room", action="store_true", help="as if the weights did not fit")
    options = parser.parse_args()
    rows = fmpt.launch(measure_all, options.ranks, (options.models, options.rounds, not options.without_room))
    header = ["model", "plain, ms", "under fmpt.apply", "under attached.apply"]
    common.publish("generation", rows, header, rows)


if __name__ == "__main__":
    main()
