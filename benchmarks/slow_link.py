"""Counted bytes between two halves of the ranks, beside fmpt.plan's model of them: python -m benchmarks.slow_link"""

import contextlib
import functools
import socket
import struct
from pathlib import Path

import torch
import torch.distributed as dist

import fmpt
from benchmarks import common
from benchmarks.plans import setting_of
from fmpt.report import size_text

ACCUM = 2
BYTES_RECEIVED = 128  # its place in Linux's tcp_info


def received():
    """The bytes that have come in on each of this process's TCP connections, as the kernel has counted them."""
    found = {}
    for path in filter(Path.is_socket, list(Path("/proc/self/fd").iterdir())):
        with contextlib.suppress(OSError), socket.fromfd(int(path.name), socket.AF_INET6, socket.SOCK_STREAM) as each:
            info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
            (count,) = struct.unpack_from("Q", info, BYTES_RECEIVED)
            found[each.getsockname()[:2], each.getpeername()[:2]] = count
    return found


def on_the_wire(run):
    """The bytes that each rank sends each other one during `run()`, as a matrix. Collective."""
    before, everyones = received(), [None] * dist.get_world_size()
    dist.barrier()
    run()
    dist.barrier()
    dist.all_gather_object(everyones, {ends: count - before.get(ends, 0) for ends, count in received().items()})
    return torch.tensor([[sum(to.get(ends[::-1], 0) for ends in sender) for to in everyones] for sender in everyones])


def layouts(per_machine):
    return [{"zero": 3}, {"zero": fmpt.zero_shard(3, within=per_machine)}, {"zero": 3, "pp": 2}]


def compared(launch, model, microbatch, per_machine, layouts):
    """For each layout, the most bytes that leave one of two machines in a step: as modelled, and as counted."""
    cluster = {"per_machine": per_machine, "bandwidths": (1e9, 1e8), "accum": ACCUM}
    report = fmpt.plan(model, 2 * per_machine, batch=microbatch, loss_fn=common.loss_fn, **cluster)
    for keywords in layouts:
        setting = setting_of(report, **keywords)
        sent = launch(functools.partial(sent_in_a_step, model, microbatch, setting.keywords))
        there, back = sent[:per_machine, per_machine:].sum(), sent[per_machine:, :per_machine].sum()
        yield setting.across, int(max(there, back))


def sent_in_a_step(model, microbatch, keywords):
    step, batch = fmpt.build_step(common.loss_fn, **keywords), microbatch.repeat(keywords["accum"], 1)
    state, _ = step(step.init(model), batch)
    return on_the_wire(lambda: step(state, batch))


def main():
    rows, model, microbatch = [], common.llama(256, 16, 1024), torch.arange(128).view(2, 64)
    for per_machine in (2, 4):
        launch, chosen = functools.partial(fmpt.launch, nprocs=2 * per_machine), layouts(per_machine)
        found = compared(launch, model, microbatch, per_machine, chosen)
        for keywords, (modelled, counted) in zip(chosen, found, strict=True):
            words = ", ".join(f"{key}={value!r}" for key, value in keywords.items())
            sizes = [size_text(modelled), size_text(counted), f"{modelled / counted - 1:+.1%}"]
            rows.append([f"2 x {per_machine}", words, *sizes])
    common.publish("slow_link", rows, ["ranks", "layout", "model", "counted", "error"], rows)


if __name__ == "__main__":
    main()
