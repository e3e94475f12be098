"""Which watchers the daemon reminds that Slurm has something on record, and how often."""

import socket
from dataclasses import replace

from slurm_nvl.daemon.reminders import Reminders
from slurm_nvl.files.datagrams import decode
from slurm_nvl.model.protocol import Reminder
from slurm_nvl.model.silence import Address
from snapshots import snapshot


def test_only_a_node_with_our_drain_or_a_report_is_reminded_and_not_at_every_pass():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as port:
        port.bind(("127.0.0.1", 0))
        addresses, calls = dict.fromkeys(snapshot().nodes, Address(*port.getsockname())), []
        reminders = Reminders(lambda: calls.append("sinfo") or addresses)

        def sent(state):
            reminders.follow(state)
            if reminders._sending.ident:
                reminders._sending.join()
            port.sendto(b"end", port.getsockname())
            return list(map(decode, iter(lambda: port.recv(99), b"end")))

        drain = {"states": frozenset({"idle", "drain"})}
        assert (sent(snapshot(changed={"a01": drain | {"reason": "firmware"}})), calls) == ([], [])
        changed = {"a01": drain | {"reason": "nvl: lost"}, "a02": {"comment": "[nvl suspect: x]"}}
        state = snapshot(changed=changed)
        later = [sent(replace(state, now=state.now + seconds)) for seconds in (0, 19, 20)]
        assert (later, calls) == ([[Reminder()] * 2, [], [Reminder()] * 2], ["sinfo"])
