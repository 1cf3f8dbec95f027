"""The key-value store through which the processes of a one-machine job find each other."""

import socket
from datetime import timedelta

import torch.distributed as dist

HOST = "127.0.0.1"


def serve_on_loopback(timeout: float) -> dist.TCPStore:
    """Left to itself, a `TCPStore` listens on every address. Binding first also leaves no race for the port."""
    listener = socket.create_server((HOST, 0), backlog=socket.SOMAXCONN)
    return dist.TCPStore(
        HOST,
        listener.getsockname()[1],
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
