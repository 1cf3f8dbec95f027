"""How hosts meet, and the connections that carry their messages and sums. Here each host is a thread."""

import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from paceline import PacelineError
from paceline.config.placement import Placement
from paceline.runtime.store import fresh_part
from paceline.shm import frames, wire


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def each(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


def connect(size):
    store = dist.HashStore()
    return each(lambda rank: wire.Wire(dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=20))), range(size))


def assert_all_work(wires, lengths=(0, 1, 1000)):
    def messages(rank):
        return [bytes([rank]) * length * rank for length in lengths]

    gathered = each(lambda rank: [wires[rank].all_gather(own) for own in messages(rank)], range(len(wires)))
    expected = list(map(list, zip(*map(messages, range(len(wires))), strict=True)))
    assert all(own == expected for own in gathered)
    for length in lengths:
        parts = [torch.randn(length, dtype=torch.float64) for _ in wires]
        sums = [part.clone() for part in parts]
        each(lambda pair: pair[0].all_reduce(pair[1], "sum"), list(zip(wires, sums, strict=True)))
        torch.testing.assert_close(sums[0], sum(parts))
        assert all(own.equal(sums[0]) for own in sums)
    for one in wires:
        one.close()


@pytest.mark.parametrize("size", [2, 3, 5, 8])
def test_every_host_gets_every_message_and_the_same_sum_without_gloo(size, monkeypatch):
    wires = connect(size)
    monkeypatch.delattr(frames, "all_gather")
    assert_all_work(wires, (0, 1, 1000, 1_200_000, 7))


def test_hosts_that_cannot_all_connect_use_gloo(monkeypatch):
    connections = [socket.create_connection] * 2

    def only_twice(*arguments):
        if not connections:
            raise ConnectionRefusedError
        return connections.pop()(*arguments)

    monkeypatch.setattr(socket, "create_connection", only_twice)
    assert_all_work(connect(3))


def test_a_stranger_is_turned_away(monkeypatch):
    strangers, listen = [], wire._listen

    def with_a_stranger():
        listener = listen()
        strangers.append(stranger := socket.create_connection(listener.getsockname()))
        stranger.sendall(wire._greeting("0" * 32, 1))
        return listener

    monkeypatch.setattr(wire, "_listen", with_a_stranger)
    wires = connect(2)
    monkeypatch.delattr(frames, "all_gather")
    for stranger in strangers:
        with stranger:
            assert stranger.recv(1) == b""
    assert_all_work(wires)


@pytest.mark.parametrize("has_ended", [False, True])
def test_all_learn_of_a_host_that_does_not_come(has_ended):
    absent, *others = connect(5)
    if has_ended:
        absent.close()

    def wait(one):
        one.set_timeout(timedelta(seconds=600 if has_ended else 0.2))
        with pytest.raises(OSError) as raised:
            one.all_gather(b"")
        return raised.type

    assert (TimeoutError in each(wait, others)) != has_ended
    absent.close()


def test_processes_find_each_other_whatever_an_earlier_start_has_left():
    store, timeout = dist.HashStore(), timedelta(seconds=20)

    def meet(rank):
        part = fresh_part(store, Placement(rank, 3, rank, 3), timeout)
        part.add("present", 1)
        return part

    store.set("paceline/asks/1", "of a process that died")
    for _ in range(2):
        assert [part.get("present") for part in each(meet, range(3))] == [b"3"] * 3
    with pytest.raises(PacelineError, match="Processes 1, 2 did not join"):
        fresh_part(store, Placement(0, 3, 0, 3), timedelta(seconds=0.05))
