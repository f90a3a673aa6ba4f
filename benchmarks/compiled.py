"""Speed and peak memory on one GPU, beside an eager and a compiled loop: python -m benchmarks.compiled"""

import argparse
import functools

import fmpt
from benchmarks import common, trainers

TRAINERS = {
    "eager loop": trainers.autocast,
    "compiled loop": trainers.compiled,
    "fmpt": trainers.ours,
    "fmpt, compile=True": functools.partial(trainers.ours, compile=True),
}


def measure(model, shape):
    ids = common.tokens(*((2, 8) if common.SMALL else map(int, shape.split("x"))))
    runs, held = {}, {}
    for name, make in TRAINERS.items():
        before = common.memory_now()
        runs[name] = make(common.build(model), 1)
        runs[name](ids)  # compiles, and makes the optimizer's state
        held[name] = common.memory_now() - before
    common.check_losses(runs, ids)
    peaks = {}
    for name, train in runs.items():
        common.reset_peak()
        others = common.memory_now() - held[name]
        train(ids)
        peaks[name] = common.memory_now(peak=True) - others
    rounds, repeats = (2, 1) if common.SMALL else (7, 5)
    seconds = common.interleaved({name: functools.partial(train, ids) for name, train in runs.items()}, rounds, repeats)
    return [
        [
            name,
            common.spread(seconds[name]),
            *(f"{common.ratio(seconds, peer, name):.2f}x" for peer in ("eager loop", "compiled loop")),
            f"{peaks[name] / 2**20:.0f}",
        ]
        for name in runs
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2-124m", choices=common.MODELS)
    parser.add_argument("--tokens", default="4x1024", help="rows x length")
    options = parser.parse_args()
    rows = fmpt.launch(measure, 1, (options.model, options.tokens))
    header = [f"{options.model}, {options.tokens}", "ms", "over eager", "over compiled", "peak, MiB"]
    common.publish(f"compiled-{options.model}", rows, header, rows)


if __name__ == "__main__":
    main()
