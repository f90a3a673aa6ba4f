"""Step times of fmpt and its peers, interleaved on the same model, data and optimizer: python -m benchmarks.speed"""

import argparse
import functools
import itertools

import torch
import torch.distributed as dist

import fmpt
from benchmarks import common, trainers


def measure(model, shape, accum, zero, dtype, rounds):
    ranks, rows, length = dist.get_world_size(), *map(int, shape.split("x"))
    makers = trainers.at_level(ranks, zero)
    makers |= {"fmpt, not donating": functools.partial(trainers.ours, zero=zero, donate=False)} if accum == 1 else {}
    makers |= {"floor": trainers.floor}
    runs = {
        name: make(common.build(model), accum, "bf16" if dtype == "bf16" else None) for name, make in makers.items()
    }
    common.share_fmpts_scheduling()
    ids = common.tokens(rows, length)

    common.check_losses({name: train for name, train in runs.items() if name != "floor"}, ids)
    repeats = 1 if rows * length > 1024 else 2
    seconds = common.interleaved({name: functools.partial(train, ids) for name, train in runs.items()}, rounds, repeats)
    case = {"model": model, "ranks": ranks, "tokens": shape, "accum": accum, "zero": zero, "dtype": dtype}
    peer = min(
        (name for name in seconds if not name.startswith(("fmpt", "floor"))), key=lambda name: seconds[name]["median"]
    )
    return case | {"seconds": seconds, "peer": peer, "ratio": common.ratio(seconds, peer, "fmpt")}


def plot(results, name):
    from matplotlib import pyplot

    shown = [r for r in results if (r["model"], r["accum"]) == (results[0]["model"], results[0]["accum"])]
    shapes = list(dict.fromkeys(r["tokens"] for r in shown))
    figure, axes = pyplot.subplots(
        1, len(shapes), figsize=(5 * len(shapes), 3.2), sharex=True, squeeze=False, layout="constrained"
    )
    for panel, shape in zip(axes[0], shapes, strict=True):
        cases = [r for r in shown if r["tokens"] == shape][::-1]
        labels = [f"{r['ranks']} rank{'s' * (r['ranks'] > 1)}, zero {r['zero']}\nvs {r['peer']}" for r in cases]
        panel.bar_label(panel.barh(labels, [r["ratio"] for r in cases], height=0.6), fmt="%.2fx", padding=3)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=f"{cases[0]['model']}, {shape} tokens a rank", xlabel="speed of fmpt over the fastest peer")
        panel.margins(x=0.15)
        panel.tick_params(axis="y", labelsize=8)
    figure.savefig(common.RESULTS / f"{name}.png", dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["gpt2", "llama"], choices=common.MODELS)
    parser.add_argument("--tokens", nargs="+", default=["4x32", "16x128"], help="rows x length of one rank's batch")
    parser.add_argument("--accum", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--ranks", nargs="+", type=int, default=[1] if torch.cuda.device_count() == 1 else [1, 2])
    parser.add_argument("--zero", nargs="+", type=int, default=[0, 1, 2, 3])
    parser.add_argument("--dtype", default="bf16", choices=["bf16", "fp32"])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--name", default="speed", help="of the files that are written")
    options = parser.parse_args()

    results = []
    for ranks in options.ranks:
        cases = list(
            itertools.product(options.models, options.tokens, options.accum, options.zero if ranks > 1 else [0])
        )
        results += fmpt.launch(
            lambda cases: [measure(*case, options.dtype, options.rounds) for case in cases], ranks, (cases,)
        )
    header = [
        "model",
        "ranks",
        "tokens",
        "accum",
        "zero",
        "fmpt, ms",
        "fastest peer, ms",
        "ratio",
        "not donating",
        "others, ms",
    ]
    rows = [
        [
            *(str(r[key]) for key in header[:5]),
            common.spread(r["seconds"]["fmpt"]),
            f"{r['peer']} {common.spread(r['seconds'][r['peer']])}",
            f"{r['ratio']:.2f}x",
            f"{common.ratio(r['seconds'], 'fmpt, not donating', 'fmpt') - 1:+.0%}" if r["accum"] == 1 else "",
            ", ".join(
                f"{n} {1e3 * s['median']:.1f}" for n, s in r["seconds"].items() if n != r["peer"] and "fmpt" not in n
            ),
        ]
        for r in results
    ]
    common.publish(options.name, results, header, rows)
    plot(results, options.name)


if __name__ == "__main__":
    main()
