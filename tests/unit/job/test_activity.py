"""The signs of activity, and the racks in which hangs keep coming."""

import os
import random
import socket
import subprocess
import sys
import threading

import pytest

from harness.cluster import wait
from slurm_nvl.job import ras
from slurm_nvl.job.sensor import Sensor, network_bytes, read_gpus
from slurm_nvl.model.evidence import Activity
from slurm_nvl.policy.activity import is_at_work, may_be_computing
from slurm_nvl.policy.hanging_racks import Hang, hanging_racks


@pytest.mark.parametrize(
    ("listed", "at_work", "computing"),
    [
        ("100, 0\n100, 1\n", False, False),  # both wait in a collective
        ("100, 0\n98, 35\n", True, False),
        ("100, 0\r\n0, 0\r\n", False, True),  # one waits for the other's work on the CPU
        ("[N/A], [N/A]\n", True, True),
        ("", True, True),  # nvidia-smi has not answered
    ],
)
def test_gpus_that_work_are_told_from_those_that_spin(listed, at_work, computing):
    activity = Activity(0, 0, 0, 2, *read_gpus(listed))
    assert (is_at_work(activity), may_be_computing(activity)) == (at_work, computing)


def test_infiniband_counts_words(tmp_path):
    counters = tmp_path / "mlx5_0/ports/1/counters"
    counters.mkdir(parents=True)
    for name, text in (("rcv_data", 10**15), ("xmit_data", "N/A (no PMA)"), ("rcv_errors", 10**16)):
        (counters / f"port_{name}").write_text(f"{text}\n")
    assert network_bytes(tmp_path) // 10**15 == 4


@pytest.mark.parametrize(
    ("work", "sign"),
    [
        ("os.write(os.open(os.devnull, os.O_WRONLY), bytes(10**6)); time.sleep(0.01)", "storage"),
        ("mmap.mmap(-1, 10**6).write(bytes(10**6))", "page_faults"),
        ("pass", "busy_processes"),
    ],
)
def test_a_process_shows_what_it_does(monkeypatch, work, sign):
    monkeypatch.setenv("PATH", "")
    program = f"import mmap, os, time\nprint(flush=True)\nwhile True: {work}"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as worker:
        try:
            worker.stdout.readline()
            sensor = Sensor([worker.pid])

            def shown():
                activity = sensor.sample([worker.pid])._replace(network=0)
                return getattr(activity, sign) and is_at_work(activity) == (work != "pass")

            assert wait(sign, shown, limit=20)
        finally:
            worker.kill()
    assert not any(Sensor([os.getpid()]).sample([])[1:])


@pytest.mark.parametrize(
    ("answer", "counts"),
    [
        ('OK\nOK\n{"timestamp": 5, "collective_counts": {\n "AllReduce": 7\n}}', 1),
        ("OK\nERROR: Unknown command SET FORMAT json\n 3 ranks have launched up to operation 7", 1),
        ("OK\nERROR: Unknown command SET FORMAT json\nErrors\n", 0),
    ],
)
def test_nccls_counts_are_read_in_either_format(answer, counts):
    def serve():
        with server.accept()[0] as connection:
            connection.recv(999)
            connection.sendall(answer.encode())

    with socket.create_server(("localhost", 0)) as server:
        threading.Thread(target=serve).start()
        found = ras.operation_counts(f"localhost:{server.getsockname()[1]}")
    assert [("7" in each, "5" in each) for each in found] == [(True, False)] * counts


def hangs(*rows):
    return [Hang(at, user, frozenset(racks), named) for at, (user, racks, named) in enumerate(rows)]


@pytest.mark.parametrize(
    ("found", "rack_count", "named"),
    [
        (hangs(("u", "a", ""), ("v", "ab", ""), ("w", "ac", "")), 16, {"a": 3}),
        (hangs(*[("u", "abcdefgh", "c")] * 3), 16, {"c": 3}),
        (hangs(*[("u", "a", "")] * 9), 16, {}),  # one broken program, restarted in place
        (hangs(*[("u", "a", "a")] * 9), 16, {}),
        (hangs(("u", "a", ""), ("v", "a", ""), ("w", "a", "")), 2, {}),
        (hangs(("u", "a", ""), ("v", "a", "")), 128, {}),
    ],
)
def test_a_rack_is_named_only_if_chance_does_not_explain_its_hangs(found, rack_count, named):
    assert hanging_racks(found, rack_count) == named


def test_hangs_that_fall_at_random_seldom_name_a_rack():
    chance, racks = random.Random(1), "abcdefghijklmnop"
    weeks = [
        hangs(*((str(user), chance.sample(racks, chance.randint(1, 4)), "") for user in range(12)))
        for _ in range(200)
    ]
    assert sum(bool(hanging_racks(week, len(racks))) for week in weeks) <= 10
