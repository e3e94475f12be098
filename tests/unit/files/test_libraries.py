"""What the libraries do for us: text, times, stored state, YAML and HTTP."""

import gzip
import http.server
import json
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from datetime import datetime, timezone

import pytest

from slurm_nvl.config import load_config
from slurm_nvl.files import post
from slurm_nvl.files.state import StateFile
from slurm_nvl.files.text import read_text
from slurm_nvl.inventory import from_yaml, read_inventory
from slurm_nvl.model.errors import FileError
from slurm_nvl.model.racks import Rack
from slurm_nvl.model.spans import read_span
from slurm_nvl.simulator.tables import moment

TABLE = "node,rack\n" + "".join(f"n{n},r{n // 18}\n" for n in range(400))
UNICODE = ("utf-8", "utf-16-le", "utf-16-be")


def read(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    return read_text(tmp_path / "file")


@pytest.mark.parametrize("encoding", [*UNICODE, "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["", "né", "r1,機架 😀\n", "\x1b[1mok\x1b[0m\n" * 9, TABLE + "é"])
def test_unicode_reads_with_a_mark_and_without(tmp_path, encoding, text):
    assert read(tmp_path, f"\ufeff{text}".encode(encoding)) == text
    if encoding in UNICODE:
        assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("encoding", "odd"), [*(("cp1252", odd) for odd in "é€…°\xa0"), ("latin-1", "\x81")]
)
@pytest.mark.parametrize("rest", [TABLE[:34], "# coding: latin-1\nrack: {spares: 1}\n", TABLE])
def test_one_western_letter_reads_wherever_it_stands(tmp_path, encoding, odd, rest):
    for text in (odd + rest, rest + odd, rest + odd + "\n"):
        assert read(tmp_path, text.encode(encoding)) == text


def test_line_ends_and_the_end_of_file_mark_of_dos(tmp_path):
    assert read(tmp_path, b"a\r\nb\rc\r\r\n\x1a") == "a\nb\nc\n"


@pytest.mark.parametrize(
    "data", [b"\0" * 64, b"\x7fELF\2\1\1\0\0\0", gzip.compress(TABLE.encode(), mtime=0)]
)
def test_binary_files_are_refused(tmp_path, data):
    with pytest.raises(FileError, match="not a text file"):
        read(tmp_path, data)


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-04T14:00:00Z",
        "2026/3/4 14:00 utc",
        "2026-03-04 16:00:00,75+0200",
        "2026-03-04 -14:00",
        "4 Mar 2026 2:00 PM GMT",
        "Wed Mar 4 09:00:00 2026 -0500",
    ],
)
def test_times_with_a_zone(text):
    assert moment(text) == datetime(2026, 3, 4, 14, tzinfo=timezone.utc).timestamp()


@pytest.mark.parametrize("text", ["2026-03-31T14:00:00", "31.03.2026 14:00", "3/31/2026 2:00 PM"])
def test_times_with_no_zone_are_local(text):
    assert moment(text) == datetime(2026, 3, 31, 14).timestamp()


@pytest.mark.parametrize("text", ["01/02/2024", "31/03/26", "14:00", "March 2026", "Mar 31"])
def test_a_date_is_never_guessed(text):
    with pytest.raises(ValueError, match="only one meaning: write the year first"):
        moment(text)


@pytest.mark.parametrize("text", ["2026-13-01", "2026-03-04 14:00 CST", "2026-03-04 14:00 UTC+2"])
def test_times_that_dateutil_could_misread_are_refused(text):
    with pytest.raises(ValueError, match="is not a time: write"):
        moment(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("250ms", 0.25), ("500 milliseconds", 0.5), ("5m", 300), ("5 mins", 300), ("1y", 31_536_000)],
)
def test_lengths_of_time(text, seconds):
    assert read_span(text) == seconds


def test_the_config_takes_numbers_and_switches_as_people_type_them(tmp_path):
    path = tmp_path / "nvl.yaml"
    path.write_text("rack: {nodes: 010}\ndaemon: {poll_interval: .25, observe_only: Yes}")
    config = load_config(path)
    assert config.rack.nodes == 10
    assert (config.daemon.poll_interval, config.daemon.observe_only) == (0.25, True)


@dataclass
class Stored:
    counts: dict[str, int] = field(default_factory=dict)
    other: tuple[str, ...] = ()


def test_state_comes_back_in_its_declared_types(tmp_path):
    file, state = StateFile(tmp_path / "state", Stored), Stored({"n1": 2}, ("a", "b"))
    file.save(state)
    assert file.path.read_text() == '{"counts": {"n1": 2}, "format": 1, "other": ["a", "b"]}'
    assert file.peek() == state


@pytest.mark.parametrize(("key", "value"), [("counts", {"n1": "2"}), ("other", [1]), ("new", 1)])
def test_damaged_state_names_the_field(tmp_path, key, value):
    (tmp_path / "state").write_text(json.dumps({"format": 1, key: value}))
    with pytest.raises(ValueError, match=f"its '{key}' makes no sense"):
        StateFile(tmp_path / "state", Stored).peek()


def test_a_written_inventory_reads_back(tmp_path):
    racks = (Rack("010", ("n1", "n2"), 'hall "é" 😀: #1'), Rack("no", ("null",)))
    text = from_yaml.render(racks)
    assert text.startswith('racks:\n  - name: "010"\n    nodes: "n[1-2]"\n')
    (tmp_path / "racks.yaml").write_text(text, "utf-8")
    assert read_inventory([tmp_path / "racks.yaml"]).racks == racks


@pytest.fixture
def receiver():
    """Answers with each of its `statuses` in turn. For None, it hangs up."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.got.append((self.path, self.headers["Proxy-Authorization"], body))
            if status := server.statuses.pop(0):
                self.send_response(status)
                self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.got, server.address = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def send(url, **variables):
    command = [sys.executable, post.__file__, url]
    return subprocess.run(command, input="{}", env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("statuses", "exit_status"), [([204], 0), ([503, 200], 0), ([404], 1), ([None], 1)]
)
def test_a_post_is_repeated_only_if_it_was_not_taken(receiver, statuses, exit_status):
    receiver.statuses = [*statuses, 200]
    assert send(f"http://{receiver.address}/hook").returncode == exit_status
    assert receiver.got == [("/hook", None, b"{}")] * len(statuses)


def test_a_post_goes_through_the_sites_proxy_unless_exempt(receiver):
    receiver.statuses = [200, 200]
    url, proxy = f"http://{receiver.address}/hook", f"http://me:p%40ss@{receiver.address}"
    send(url, http_proxy=proxy)
    send(url, http_proxy=proxy, no_proxy="127.0.0.1")
    assert receiver.got == [(url, "Basic bWU6cEBzcw==", b"{}"), ("/hook", None, b"{}")]
