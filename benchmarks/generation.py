"""The time to generate at ZeRO level 3, beside that of a plain model on each rank: python -m benchmarks.generation"""

import argparse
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


def measure(name, rounds):
    """A row of the table."""
    model = common.build(name)
    state = fmpt.build_step(common.loss_fn, zero=3).init(model)
    plain = copy.deepcopy(model).to(compute_device()).eval()
    prompts = common.tokens(ROWS, PROMPT)

    def without_room():
        with mock.patch.object(rereads, "free_memory", return_value=0):
            return fmpt.apply(state, generate, prompts)

    runs = {
        "plain": lambda: generate(plain, prompts),
        "level 3": lambda: fmpt.apply(state, generate, prompts),
        "without room": without_room,
    }
    assert torch.equal(runs["level 3"](), runs["plain"]())
    seconds = common.interleaved(runs, rounds, 1)
    ratios = [f"{common.ratio(seconds, run, 'plain'):.2f}x" for run in ("level 3", "without room")]
    return [name, common.spread(seconds["plain"]), common.spread(seconds["level 3"]), *ratios]


def measure_all(models, rounds):
    return [measure(name, rounds) for name in models]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["gpt2", "llama"], choices=common.MODELS)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    rows = fmpt.launch(measure_all, options.ranks, (options.models, options.rounds))
    header = ["model", "plain, ms", "level 3, ms", "ratio", "ratio where the weights do not fit"]
    common.publish("generation", rows, header, rows)


if __name__ == "__main__":
    main()
