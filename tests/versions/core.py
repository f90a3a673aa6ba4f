"""A use of each required package, with no other installed: python core.py FOLDER, on any number of ranks."""

import socket
import sys
from pathlib import Path

import optree
import psutil
import safetensors.torch
import torch
import torch.distributed as dist

import fmpt

CONFIG = """{
  train_micro_batch_size_per_gpu: 8  // Hjson, as DeepSpeed reads it
  gradient_clipping: 1.0
  bf16: {enabled: true}, zero_optimization: {stage: 3}, optimizer: {type: "AdamW", params: {lr: 0.01}}
}"""


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 1))


def points():
    x = torch.linspace(-1, 1, 640).view(40, 16)
    return {"x": x, "y": x.mean(1, keepdim=True).sin()}


def loss_fn(model, batch):
    return torch.nn.functional.mse_loss(model(batch["x"]), batch["y"])


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def one_step(state, **keywords):
    step = fmpt.build_step(loss_fn, optimizer=fmpt.optim.sgd(0.1), **keywords)
    return fmpt.state_dict(step(step.init(state), points())[0])


def main(folder):
    config_file = folder / f"config-{psutil.Process().pid}.json"
    config_file.write_text(CONFIG)
    step = fmpt.build_step(loss_fn, **fmpt.read_config(config_file))
    state, history = fmpt.fit(step, step.init(network()), [points()] * 20, shard=True, checkpoint=folder / "run")
    assert history["loss"][-1] < history["loss"][0] / 2
    weights = fmpt.state_dict(state)
    same(fmpt.state_dict(optree.tree_map(torch.clone, state, namespace="fmpt")), weights)

    fmpt.save(state, folder / "saved")
    same(fmpt.state_dict(fmpt.load(folder / "saved", like=step.init(network()))), weights)
    fmpt.export(state, folder / "exported")
    same(safetensors.torch.load_file(folder / "exported/model.safetensors"), weights)
    same(fmpt.state_dict(step.init(network().to("meta"), weights=folder / "exported")), weights)

    if dist.is_initialized():
        split = fmpt.build_step(loss_fn, tp=fmpt.tensor_parallel(2, plan={"0": "column", "2": "row"}))
        same(fmpt.state_dict(split.init(network().to("meta"), weights=folder / "exported")), weights)
    else:
        torch.testing.assert_close(fmpt.launch(lambda: one_step(network(), zero=3), 2), one_step(network()))
    assert any(each.family == socket.AF_INET for addresses in psutil.net_if_addrs().values() for each in addresses)
    print("all used")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
