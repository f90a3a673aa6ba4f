"""Real torchrun agents on loopback restart a job whose rank has died."""

import contextlib
import os
import socket
import subprocess
import sys

import pytest

from tests.programs import LIMIT, ROOT, python

TRAIN = """
import os, pathlib, signal, sys
import torch
import fmpt

folder, victims, machine = pathlib.Path(sys.argv[1]), sys.argv[2], os.environ["MACHINE"]
torch.manual_seed(0)
step = fmpt.build_step(lambda model, x: model(x).square().mean(), zero=2, optimizer=fmpt.optim.sgd(0.1, momentum=0.9))
model, batches = torch.nn.Linear(8, 8), torch.randn(len(victims) + 2, 4, 8)
state = step.init(model)
if fmpt.latest(folder):
    state = fmpt.load(folder, like=state)
for call in range(int(state.calls), len(batches)):
    state, _ = step(state, step.shard(batches[call]))
    fmpt.save(state, folder)
    if victims[call : call + 1] == machine:
        os.kill(os.getpid(), signal.SIGKILL)
    if call < len(victims):
        # As in a collective of NCCL, this rank does not notice. Its agent restarts it without counting a restart.
        signal.pause()

optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
for batch in batches:
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
torch.testing.assert_close(fmpt.state_dict(state), dict(model.state_dict()))
print("finished after", os.environ["TORCHELASTIC_RESTART_COUNT"], "counted restarts")
"""


@pytest.mark.long
def test_two_agents_recover_twice_in_a_row_from_a_killed_rank_of_either(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"127.0.0.1:{free.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        agents = {}
        for machine in "AB":
            options = ["--nnodes=2", "--max-restarts=9", "--local-addr=127.0.0.1", "--monitor-interval=0.1"]
            options += ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", f"--rdzv-conf=is_host={machine == 'A'}"]
            command = [sys.executable, "-m", "torch.distributed.run", *options, "train.py", "run", "AABB"]
            env = {**os.environ, "MACHINE": machine, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
            log = stack.enter_context(open(tmp_path / machine, "w"))
            agents[machine] = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=log, stderr=log)
            stack.enter_context(agents[machine])
            stack.callback(agents[machine].terminate)
        for machine, agent in agents.items():
            assert agent.wait(LIMIT) == 0, (tmp_path / machine).read_text()[-3000:]
            assert "finished after 2 counted restarts" in (tmp_path / machine).read_text()


CRASH = """
import os, sys, threading
import torch
import fmpt

step = fmpt.build_step(len)
step.init(torch.nn.Linear(1, 1))
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    torch.distributed.destroy_process_group = threading.Event().wait  # as NCCL's does, while a peer is in a collective
    if step.data_rank == 1:
        {crash}
    threading.Event().wait()
print("restarted")
"""


@pytest.mark.parametrize("crash", ["raise KeyError", pytest.param("sys.exit(3)", marks=pytest.mark.long)])
def test_a_rank_that_crashes_exits_though_the_others_are_stuck(crash, tmp_path):
    (tmp_path / "train.py").write_text(CRASH.format(crash=crash))
    assert python(tmp_path / "train.py", ranks=2, options=["--max-restarts=1"]).count("restarted") == 2
