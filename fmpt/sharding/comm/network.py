"""Chooses the network interface for gloo, which carries fmpt's votes beside NCCL too.

Left alone, gloo listens on the address of the host's name. That is often loopback, which no other machine can reach.
"""

import ipaddress
import os
import socket
from typing import Any

import psutil
import torch.distributed as dist


def choose_interface(store: Any, rank: int, ranks: int) -> None:
    """Point gloo at the interface that reaches the master, unless the user has chosen one. Collective.

    On the master's own machine that may be loopback. Its ranks then take the one that reaches another machine's rank.
    """
    master = _master_of(store)
    if master is None:
        return
    own = _address_towards(master)
    store.set(f"fmpt/address/{rank}", own)
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    if _is_loopback(own):
        own = _address_towards(_first_outside_address(store, ranks) or own)
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = interface.partition(":")[0]  # "eth0:1" is a second address of eth0
            return


def _master_of(store: Any) -> str | None:
    """Give the host that serves `store`. A store in a file has none."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return store.host
    return None


def _first_outside_address(store: Any, ranks: int) -> str | None:
    """Give the address of the first rank that does not reach the master over loopback."""
    for rank in range(ranks):
        address = store.get(f"fmpt/address/{rank}").decode()
        if not _is_loopback(address):
            return address
    return None


def _address_towards(host: str) -> str:
    """Give this machine's address on its route to `host`. Connecting a datagram socket sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
