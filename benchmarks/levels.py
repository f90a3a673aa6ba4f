"""Each ZeRO level on two GPU ranks: its all-gathers, peak memory and time: python -m benchmarks.levels

Under `make gpu` the two may share one GPU. Their messages then pass through the host, so no time is given.
"""

import functools
import gc
from unittest import mock

import torch

import fmpt
from benchmarks import common, trainers
from fmpt.sharding.comm.group import Group


def measure(zero, timed):
    ids, model = common.tokens(*((2, 8) if common.SMALL else (4, 512))), common.build("gpt2-124m")
    count = sum(weight.numel() for weight in model.parameters())
    gc.collect()
    before = common.memory_now()
    train = trainers.ours(model, 2, zero=zero)
    first = float(train(ids))
    with mock.patch.object(Group, "all_gather_into", autospec=True, side_effect=Group.all_gather_into) as gather:
        second = float(train(ids))
    assert second < first, "the loss did not fall"
    gathered = sum(call.args[1].numel() for call in gather.call_args_list) / count
    del gather  # it holds the tensors that it has seen
    gc.collect()
    common.reset_peak()
    train(ids)
    peak = common.memory_now(peak=True) - before
    seconds = common.interleaved({"step": functools.partial(train, ids)}, 5, 3)["step"] if timed else None
    return [
        str(zero),
        f"{second:.4f}",
        f"{gathered:.1f}",
        f"{peak / 2**20:.0f}",
        common.spread(seconds) if timed else "",
    ]


def main():
    timed = torch.cuda.device_count() > 1
    rows = fmpt.launch(lambda: [measure(zero, timed) for zero in range(4)], 2)
    common.publish("levels", rows, ["zero", "second loss", "models gathered a step", "peak a rank, MiB", "ms"], rows)
    assert float(rows[3][2]) > 2, "level 3 gathered too little"


if __name__ == "__main__":
    main()
