"""A model, not a measurement, of each GPU's traffic and memory for a 7B Llama: python -m benchmarks.scale"""

import torch

import fmpt
from benchmarks import common
from fmpt.sharding.comm.group import FEW
from fmpt.tools.table import size_text


def sent(zero, ranks, accum):
    """Bytes that one rank sends for each parameter in a step under amp. The tests compare this with counted bytes."""
    if zero == 0 and ranks == 2:
        return 2 if accum == 1 else 4
    reductions = accum if zero > 1 else 1
    width = 2 if reductions == accum and ranks <= FEW else 4
    gathers = [4, 2, 2, 4 * accum][zero]
    return (reductions * width + gathers) * (ranks - 1) / ranks


def main():
    with torch.device("meta"):
        model = common.llama(4096, 32, 32000)
    count, rows = sum(weight.numel() for weight in model.parameters()), []
    for ranks in (8, 64, 1024):
        for zero, setting in enumerate(fmpt.plan(model, ranks).settings[:4]):
            sizes = [count * sent(zero, ranks, 1), count * sent(zero, ranks, 4), setting.state, setting.in_flight]
            rows.append([str(ranks), str(zero), *map(size_text, sizes)])
    common.publish("scale", rows, ["GPUs", "zero", "sent a step, accum 1", "accum 4", "state", "in flight"], rows)


if __name__ == "__main__":
    main()
