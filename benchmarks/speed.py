"""Step times of fmpt and its peers, interleaved on the same model, data and optimizer: python -m benchmarks.speed"""

import argparse
import functools

import torch
import torch.distributed as dist

import fmpt
from benchmarks import common, trainers

CASES = [  # the ranks, the rows x length of one rank's batch, and the ZeRO level
    (1, "4x32", 0),
    (2, "4x32", 0),
    (2, "4x32", 1),
    (2, "4x32", 2),
    (2, "4x32", 3),
    (1, "8x128", 0),
    (2, "8x128", 3),
]


def measure(model, shape, accum, zero, dtype, rounds):
    ranks, rows, length = dist.get_world_size(), *map(int, shape.split("x"))
    makers = trainers.at_level(ranks, zero)
    makers["floor"] = trainers.floor
    runs = {
        name: make(common.build(model), accum, "bf16" if dtype == "bf16" else None) for name, make in makers.items()
    }
    common.share_fmpts_scheduling()
    ids = common.tokens(rows, length)

    common.check_losses({name: train for name, train in runs.items() if name != "floor"}, ids)
    seconds = common.interleaved({name: functools.partial(train, ids) for name, train in runs.items()}, rounds, 1)
    case = {"model": model, "ranks": ranks, "tokens": shape, "accum": accum, "zero": zero, "dtype": dtype}
    peers = [name for name in seconds if name not in ("fmpt", "floor")]
    peer = min(peers, key=lambda name: seconds[name]["median"])
    return case | {"seconds": seconds, "peer": peer, "ratio": common.ratio(seconds, peer, "fmpt")}


def measure_each(cases, options):
    return [measure(options.model, shape, options.accum, zero, options.dtype, options.rounds) for shape, zero in cases]


def row(result):
    seconds = result["seconds"]
    peers = [name for name in seconds if name not in ("fmpt", "floor")]
    ratios = ", ".join(f"{name} {common.ratio(seconds, name, 'fmpt'):.2f}x" for name in peers)
    case = [str(result[key]) for key in ("ranks", "tokens", "zero")]
    return [*case, common.spread(seconds["fmpt"]), f"{common.ratio(seconds, 'floor', 'fmpt'):.2f}x", ratios]


def plot(results):
    """Draw a bar for each case: fmpt's speed over that of the fastest peer."""
    from matplotlib import pyplot

    labels = []
    for result in results:
        ranks = "1 rank" if result["ranks"] == 1 else f"{result['ranks']} ranks"
        labels.append(f"{ranks}, {result['tokens']} tokens, zero={result['zero']}\nvs {result['peer']}")
    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    bars = axes.barh(labels, [result["ratio"] for result in results], height=0.6)
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="speed of fmpt over the fastest peer")
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.tick_params(axis="y", labelsize=8)
    figure.savefig(common.RESULTS / "speed.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama", choices=common.MODELS)
    parser.add_argument("--tokens", nargs="+", default=["4x32", "8x128"], choices=["4x32", "8x128"])
    parser.add_argument("--accum", type=int, default=1)
    parser.add_argument(
        "--ranks", nargs="+", type=int, choices=[1, 2], default=[1] if torch.cuda.device_count() == 1 else [1, 2]
    )
    parser.add_argument("--dtype", default="bf16", choices=["bf16", "fp32"])
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()

    results = []
    for ranks in options.ranks:
        cases = [(shape, zero) for count, shape, zero in CASES if count == ranks and shape in options.tokens]
        results += fmpt.launch(measure_each, ranks, (cases, options))
    results.sort(key=lambda result: result["tokens"])
    header = ["ranks", "tokens", "zero", "fmpt, ms", "floor", "peers"]
    common.publish("speed", results, header, [row(result) for result in results])
    plot(results)


if __name__ == "__main__":
    main()
