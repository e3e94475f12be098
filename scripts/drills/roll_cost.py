"""scripts/benchmark roll: the daemon's CPU time for the roll call of 128 racks, on the loopback."""

from __future__ import annotations

import multiprocessing
import resource
import selectors
import socket
import statistics
import time
from collections.abc import Callable

import click

from slurm_nvl.daemon.roll_call import RollCall
from slurm_nvl.files.datagrams import LONGEST, decode, encode
from slurm_nvl.model.protocol import Call, Present
from slurm_nvl.model.roll_call import INTERVAL
from slurm_nvl.model.settings import Config
from slurm_nvl.model.silence import Address
from slurm_nvl.policy.drains.roll import Standing

_RACK = 18
_NODES = 128 * _RACK


def _answer_forever(ports: list[socket.socket]) -> None:
    """One process stands in for every watcher."""
    waiting = selectors.DefaultSelector()
    for number, port in enumerate(ports):
        waiting.register(port, selectors.EVENT_READ, (f"n{number}", port))
    while True:
        for key, _ in waiting.select():
            node, port = key.data
            datagram, caller = port.recvfrom(LONGEST)
            if isinstance(call := decode(datagram), Call):
                port.sendto(encode(Present(call.token, node, time.monotonic(), True)), caller)


def _cpu_time(round_: Callable[[], None], runs: int) -> float:
    def once() -> float:
        began = time.process_time()
        round_()
        return time.process_time() - began

    return statistics.median(once() for _ in range(runs))


@click.command("roll")
@click.option("--runs", type=click.IntRange(1), default=21, show_default=True)
def main(runs: int) -> None:
    """Beside a bare loop that sends and receives as many datagrams."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    ports = [socket.socket(type=socket.SOCK_DGRAM) for _ in range(_NODES)]
    for port in ports:
        port.bind(("127.0.0.1", 0))
    addresses = {f"n{number}": Address(*port.getsockname()) for number, port in enumerate(ports)}
    watchers = multiprocessing.get_context("fork").Process(target=_answer_forever, args=(ports,))
    watchers.start()
    try:
        roll_call, caller = (
            RollCall(Config(), lambda: addresses, lambda: None),
            socket.socket(type=socket.SOCK_DGRAM),
        )
        roll_call.learn_addresses()
        names = tuple(addresses)
        racks = [names[first : first + _RACK] for first in range(0, _NODES, _RACK)]
        nodes = {name: Standing(rack) for rack in racks for name in rack}
        call, heard = encode(Call("0" * 16, 0, ())), list[int]()

        def bare() -> None:
            for address in addresses.values():
                caller.sendto(call, address)
                caller.recv(LONGEST)

        def ours() -> None:
            roll_call.call(nodes)
            heard.append(len(roll_call.answering) - len(roll_call.silences()))

        seconds, floor = _cpu_time(ours, runs), _cpu_time(bare, runs)
    finally:
        watchers.kill()
    click.echo(
        f"{_NODES} nodes: {1000 * seconds:.0f} ms, {seconds / floor:.2f}x the bare loop, "
        f"{seconds / INTERVAL:.1%} of a core; at least {min(heard)} were heard"
    )
