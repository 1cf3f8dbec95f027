"""Running the tests of several processes on a single GPU, with the real NCCL."""

import os
from contextlib import nullcontext
from unittest import mock

import torch


def as_a_machine_of_its_own():
    """NCCL and Paceline refuse two processes of one host on one GPU. As two hosts, they talk over loopback."""
    if torch.cuda.device_count() != 1:
        return nullcontext()
    os.environ.update(NCCL_HOSTID=(name := f"machine-{os.getpid()}"), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return mock.patch("socket.gethostname", lambda: name)
