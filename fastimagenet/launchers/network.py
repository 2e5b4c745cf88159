"""Choosing the network interface, which NCCL and Gloo would otherwise guess: often loopback or a Docker bridge."""

import ipaddress
import logging
import os
import socket

import psutil

from fastimagenet.errors import UserError
from fastimagenet.launchers.job import NodePlace

log = logging.getLogger(__name__)


def own_address(towards: str, port: int) -> str:
    """This machine's address on the route to `towards`. Nothing is sent."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(towards, port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    except OSError as error:
        raise UserError(f"There is no route to {towards}: {error.strerror}. Check that name or address.") from None


def choose_interface(place: NodePlace, port: int) -> str:
    """Point NCCL and Gloo at the route to the first machine, unless the user has. Returns the address on it."""
    address = own_address(place.address, port)
    if place.peer and ipaddress.ip_address(address).is_loopback:
        address = own_address(place.peer, port)  # Debian resolves a machine's own name to 127.0.1.1
    interfaces = psutil.net_if_addrs().items()
    name = next((name for name, each in interfaces if any(one.address.split("%")[0] == address for one in each)), "lo")
    # To NCCL a bare name is a prefix.
    defaults = {"NCCL_SOCKET_IFNAME": f"={name}", "GLOO_SOCKET_IFNAME": name}
    kept = "".join(f" Keeping your {key}={os.environ[key]}." for key in defaults if key in os.environ)
    log.info("The route to %s is through %s, from %s.%s", place.address, name, address, kept)
    for key, value in defaults.items():
        os.environ.setdefault(key, value)
    return address
