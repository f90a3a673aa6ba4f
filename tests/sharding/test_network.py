"""Ranks on several machines find each other with nothing set."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

from fmpt.sharding.comm import network
from tests.programs import LIMIT, ROOT

INTERFACES = {"lo": ["127.0.0.1"], "docker0": ["172.17.0.1"], "ib0:1": ["10.0.0.1"], "eth0": ["10.1.0.1", "fd00::1"]}


@pytest.mark.parametrize(
    ("routes", "other", "chosen", "wanted"),
    [
        ({"127.0.0.1": "fd00::1"}, None, None, "eth0"),
        ({"127.0.0.1": "127.0.0.1", "10.0.0.2": "10.0.0.1"}, "10.0.0.2", None, "ib0"),  # on the master's own machine
        ({"127.0.0.1": "127.0.0.1"}, "127.0.0.1", None, "lo"),
        ({"127.0.0.1": "10.1.0.1"}, None, "docker0", "docker0"),
    ],
)
def test_the_interface_is_the_one_that_reaches_the_master(routes, other, chosen, wanted):
    store = dist.PrefixStore("job", dist.TCPStore("127.0.0.1", 0, is_master=True))
    if other:
        store.set("fmpt/address/1", other)
    interfaces = {name: [SimpleNamespace(address=each) for each in own] for name, own in INTERFACES.items()}
    with (
        mock.patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": chosen} if chosen else {}, clear=True),
        mock.patch.object(network, "_address_towards", routes.__getitem__),
        mock.patch.object(network.psutil, "net_if_addrs", lambda: interfaces),
    ):
        network.choose_interface(store, 0, 2)
        assert os.environ["GLOO_SOCKET_IFNAME"] == wanted
    assert store.get("fmpt/address/0").decode() == routes["127.0.0.1"]


TRAIN = """
import os
from tests import models, oracle

for zero in (2, 3):
    oracle.obeys_law(models.mlp, models.mse, models.points(), amp="fp16", zero=zero, accum=5)
print("trained over", os.environ["GLOO_SOCKET_IFNAME"])
"""


@pytest.fixture
def machines():
    """Two network namespaces, joined by one link. Each has another interface too, which leads nowhere."""
    names = [f"fmpt{os.getpid()}{letter}" for letter in "ab"]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    if not shutil.which("ip") or os.geteuid():
        pytest.skip("making network namespaces takes iproute2 and root")
    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link add decoy type veth peer name nowhere")
            ip(f"-n {name} address add 198.51.100.1/24 dev decoy")
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 192.0.2.{number}/24 dev cable")
            for link in ("lo", "decoy", "nowhere", "cable"):
                ip(f"-n {name} link set {link} up")
        yield names


@pytest.mark.long
@pytest.mark.any_device
@pytest.mark.parametrize("master", ["192.0.2.1", "first"])
def test_two_machines_train_with_nothing_set(master, machines, tmp_path):
    """As Debian sets it up, each machine's own name stands for loopback there."""
    (tmp_path / "train.py").write_text(TRAIN)
    env = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    env["PYTHONPATH"] = os.pathsep.join([*filter(None, [env.get("PYTHONPATH")]), str(ROOT)])
    with contextlib.ExitStack() as stack:
        agents = []
        for number, (name, first) in enumerate(zip(machines, ["127.0.1.1", "192.0.2.1"], strict=True)):
            hosts = tmp_path / f"hosts{number}"
            hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 {socket.gethostname()}\n{first} first\n")
            inside = ["ip", "netns", "exec", name, "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts]
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
            torchrun += [f"--node-rank={number}", f"--master-addr={master}", "train.py"]
            log = stack.enter_context(open(tmp_path / name, "w"))
            agents.append(subprocess.Popen([*inside, *torchrun], cwd=tmp_path, env=env, stdout=log, stderr=log))
            stack.enter_context(agents[-1])
            stack.callback(agents[-1].terminate)
        for name, agent in zip(machines, agents, strict=True):
            assert agent.wait(LIMIT) == 0, (tmp_path / name).read_text()[-3000:]
            assert (tmp_path / name).read_text().count("trained over cable") == 2
