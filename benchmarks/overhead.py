"""What a step costs besides arithmetic: on a 3-layer MLP, and as weights multiply: python -m benchmarks.overhead"""

import argparse
import functools
import time

import torch
from torch import nn

import fmpt
from benchmarks import common
from fmpt.sharding.comm.devices import compute_device


def loss_fn(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def stepper(model, batch, loss_fn=loss_fn, **keywords):
    step = fmpt.build_step(loss_fn, donate=True, **keywords)
    states = [step.init(model)]
    return lambda: states.append(step(states.pop(), batch)[0])


def mlp(width):
    def make():
        layers = nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
        return nn.Sequential(*layers).to(compute_device())

    def plain(**options):
        model = make()
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        return lambda: (optimizer.zero_grad(), loss_fn(model, batch).backward(), optimizer.step())

    batch = torch.randn(32, width, device=compute_device()), torch.randn(32, 10, device=compute_device())
    return common.interleaved({"fmpt": stepper(make(), batch), "plain": plain(), "fused": plain(fused=True)}, 15, 100)


def precisions():
    """A GPT-2 step in each precision. On a CPU without fp16 units, fp16 products are computed in fp32."""
    ids, runs = common.tokens(4, 128), {}
    for amp in (None, "fp16", "bf16"):
        runs[amp or "fp32"] = stepper(common.build("gpt2"), ids, common.loss_fn, amp=amp)
    return common.interleaved(runs, 5, 1)


def growth():
    """Start-up from the meta device, and a step, at level 3 with 200 and with 2,000 weights."""
    runs, starts, batch = {}, {}, (torch.randn(4, 16), torch.randn(4, 16))
    for weights in (20, 200, 2000):  # the first warms up
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(weights // 2)))
        start = time.perf_counter()
        runs[weights] = stepper(model, batch, zero=3)
        runs[weights]()
        starts[weights] = time.perf_counter() - start
    return starts, common.interleaved(runs, 7, 1)


def publish_mlp():
    times = {32: mlp(32)}
    spread = functools.partial(common.spread, unit=1e-6)
    rows = [
        [
            str(width),
            *map(spread, t.values()),
            *(f"{common.ratio(t, peer, 'fmpt'):.2f}x" for peer in ("plain", "fused")),
        ]
        for width, t in times.items()
    ]
    common.publish(
        "mlp", times, ["width", "fmpt, us", "plain loop", "with fused AdamW", "over plain", "over fused"], rows
    )


def publish_precisions():
    times = precisions()
    rows = [[name, common.spread(each), f"{common.ratio(times, name, 'fp32'):.2f}"] for name, each in times.items()]
    common.publish("precisions", times, ["precision", "ms", "of fp32's time"], rows)


def publish_growth():
    starts, steps = fmpt.launch(growth, 1 if torch.cuda.device_count() == 1 else 2)
    rows = [[str(n), f"{1e3 * starts[n] / n:.2f}", f"{1e3 * steps[n]['median'] / n:.3f}"] for n in (200, 2000)]
    common.publish(
        "growth", [starts, steps], ["weights", "start-up and first step, ms a weight", "step, ms a weight"], rows
    )


def main():
    parts = {"mlp": publish_mlp, "precisions": publish_precisions, "growth": publish_growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=["mlp"], choices=parts)
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
