"""Addresses, ports and interfaces."""

import ipaddress
import socket

import psutil


def listen(address: str, port: int = 0) -> socket.socket:
    """Listen on one address, or on all for an empty one."""
    if not address and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, backlog=socket.SOMAXCONN, dualstack_ipv6=True)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


def resolve(host: str) -> str:
    """The host's IP address. Of a host that has both kinds, the IPv4 one, which more networks carry."""
    return str(min(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM), key=lambda found: found[0])[4][0])


def plain(address: str) -> str:
    """Without the prefix that a socket for both kinds of address puts before an IPv4 one."""
    return address.removeprefix("::ffff:")


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def is_own(address: str) -> bool:
    try:
        listen(address).close()
    except OSError:
        return False
    return True


def reachable_at(host: str) -> str:
    """What to listen on so that others can connect to `host`, a name for this machine."""
    address = resolve(host)
    # A machine's own name may be a loopback address to itself alone, and a public address may be a router's.
    is_named_loopback = is_loopback(address) and host not in (address, "localhost")
    return "" if is_named_loopback or not is_own(address) else address


def interface_towards(address: str) -> str | None:
    """The name of the interface on which packets for `address` leave."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # sends nothing
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, held in interfaces if own in (each.address.partition("%")[0] for each in held)), None)
