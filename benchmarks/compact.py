"""Step time with compact storage, and the size of the state under quantize: python -m benchmarks.compact"""

import argparse
import functools

import peft

import fmpt
from benchmarks import common, trainers

MODEL = "gpt2-88m"
STORAGE = {"plain": False, "compact(32, 32)": fmpt.compact(32, 32), "compact": True}


def times():
    rows = []
    for count, length in [(2, 32), (8, 128)]:
        ids = common.tokens(count, length)
        runs = {name: trainers.ours(common.build(MODEL), 2, compact=how) for name, how in STORAGE.items()}
        seconds = common.interleaved({name: functools.partial(train, ids) for name, train in runs.items()}, 11, 2)
        ratios = [f"{common.ratio(seconds, name, 'plain'):.2f}" for name in list(STORAGE)[1:]]
        rows.append([f"{count}x{length}", common.spread(seconds["plain"]), *ratios])
    return rows


def quantized():
    """The bytes of a Llama's frozen linear weights, which are those that differ between the two states."""
    model = peft.get_peft_model(common.build("llama"), peft.LoraConfig(target_modules="all-linear"))
    plain, small = (
        fmpt.memory(fmpt.build_step(common.loss_fn, amp="bf16", quantize=kind).init(model)) for kind in (None, "nf4")
    )
    in_4_bits = sum(size for (_, kind, _), size in small.bytes.items() if kind == "nf4")
    in_16_bits = plain.total - small.total + in_4_bits
    return [[f"{in_16_bits / 2**20:.1f}", f"{in_4_bits / 2**20:.1f}", f"{in_4_bits / in_16_bits:.3f}"]]


def main():
    parts = ["time", "quantize"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=parts, choices=parts)
    options = parser.parse_args()
    if "time" in options.parts:
        rows = times()
        common.publish("compact-time", rows, ["tokens", "plain, ms", *list(STORAGE)[1:]], rows)
    if "quantize" in options.parts:
        rows = quantized()
        common.publish("quantize", rows, ["bf16, MiB", "nf4, MiB", "ratio"], rows)


if __name__ == "__main__":
    main()
