"""Any process: the address that a host announces, and listening there.

`doctor` sends this module by value, so it imports nothing of sparktf.
"""

from __future__ import annotations

import ipaddress
import socket
from collections.abc import Mapping

VARIABLE = "SPARKTF_ADDRESS"
LOOPBACK = "127.0.0.1"


def announced(default: str, env: Mapping[str, str]) -> str:
    """The host to put before `:port`. The variable names a network, an interface, or the host."""
    wanted = env.get(VARIABLE, "").strip()
    host = _own_address(wanted) if wanted else default
    return f"[{bare(host)}]" if ":" in host else host


def chosen_interface(env: Mapping[str, str]) -> str | None:
    """The network interface of this host that the variable stands for, if it is set."""
    import psutil

    if not env.get(VARIABLE, "").strip():
        return None
    wanted = {found[4][0] for found in socket.getaddrinfo(bare(announced("", env)), 0)}
    own = psutil.net_if_addrs().items()
    return next((name for name, found in own if wanted & {one.address for one in found}), None)


def _own_address(wanted: str) -> str:
    import psutil

    own = {
        name: sorted(  # IPv4 first. An address with a zone means nothing to other hosts.
            (a.family, a.address)
            for a in found
            if a.family in (socket.AF_INET, socket.AF_INET6) and "%" not in a.address
        )
        for name, found in psutil.net_if_addrs().items()
    }
    every = [address for found in own.values() for _, address in found]
    try:
        if "/" in wanted:
            network = ipaddress.ip_network(wanted, strict=False)
            return next(address for address in every if ipaddress.ip_address(address) in network)
        if wanted in own:
            return own[wanted][0][1]
        socket.getaddrinfo(bare(wanted), 0)
    except (ValueError, StopIteration, IndexError, OSError):
        raise OSError(
            f"{VARIABLE} is {wanted!r}, which names no address here.\nSet it to a network such as "
            f"10.0.0.0/8, an interface, or an address. This host has the interfaces {list(own)}, "
            f"with the addresses {every}."
        ) from None
    return wanted


def bare(host: str) -> str:
    """An IPv6 address without its brackets, as sockets take it."""
    return host.strip("[]")


def listen(host: str) -> socket.socket:
    """On a free port, at the address by which others know this host."""
    try:
        family, *_, address = socket.getaddrinfo(bare(host), 0)[0]
        return socket.create_server(address[:2], family=family, backlog=1024)
    except OSError:  # that name is not one of its own addresses
        return listen_everywhere(1024)


def listen_everywhere(backlog: int) -> socket.socket:
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", 0), family=family, backlog=backlog, dualstack_ipv6=both)
