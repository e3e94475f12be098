"""Alerts and logs."""

import http.server
import json
import logging
import threading

from slurm_nvl.daemon.alerts import Alerter
from slurm_nvl.files import logs
from slurm_nvl.model.settings import AlertSettings


def settled():
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()


def test_alerts_are_gathered_sent_once_and_spaced(tmp_path):
    settings = AlertSettings(command=f"sh -c 'cat >>{tmp_path}/got'")
    alerter, first = Alerter(settings, tmp_path), {"a": "$(one)", "b": "two"}
    assert (alerter.update({"a": "$(one)"}, 1000), alerter.update(first, 1005)) == (True, False)
    settled()
    alerter = Alerter(settings, tmp_path)  # the next run from cron
    for now in (1010, 1020, 1070, 1075, 1200, 1300):
        alerter.update(first | {"c": "three"}, now)
    settled()
    got = [json.loads(line)["alerts"] for line in (tmp_path / "got").read_text().splitlines()]
    assert got == [["$(one)", "two"], ["three"]]


def test_a_webhook_gets_its_alert_while_the_command_hangs(tmp_path, caplog, monkeypatch):
    got = []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            got.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_error(500)

    monkeypatch.setenv("no_proxy", "*")
    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        url, server.timeout = f"http://127.0.0.1:{server.server_port}/", 60
        alerter = Alerter(AlertSettings("sleep 600", url, timeout=8, gather=0), tmp_path)
        alerter.update({"a": "one"}, 1000)
        alerter.update({"a": "one"}, 1001)
        server.handle_request()
    settled()
    assert got == [{"text": "slurm-nvl:\none", "alerts": ["one"]}]
    assert "the webhook failed with status 1: urllib.error.HTTPError: HTTP Error 500" in caplog.text
    assert "the alert command was stopped after 8 s" in caplog.text


def test_logs_have_one_event_a_line():
    record = logging.makeLogRecord({"msg": "a\nb\x1b", "levelname": "INFO", "event": {"node": "n"}})
    assert logs._Text().format(record).endswith(" a\\nb\\x1b")
    (line,) = logs._Json().format(record).splitlines()
    assert json.loads(line).items() >= {"message": "a\nb\x1b", "node": "n"}.items()


def test_an_alert_that_fails_is_sent_again_by_a_later_run_and_then_no_more(tmp_path):
    command = f"sh -c 'test -e {tmp_path}/up && cat >>{tmp_path}/got'"

    def run(problems, *times):
        alerter = Alerter(AlertSettings(command=command, gather=0), tmp_path)
        for now in times:
            alerter.update(problems, now)
            for thread in threading.enumerate():
                if not thread.daemon and thread is not threading.current_thread():
                    thread.join()

    run({"a": "one"}, 1000, 1001)
    (tmp_path / "up").touch()
    run({}, 1030)
    assert not (tmp_path / "got").exists()
    run({}, 1070)
    run({}, 1200)
    assert [json.loads(line)["alerts"] for line in (tmp_path / "got").open()] == [["one"]]
