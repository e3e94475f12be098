"""What an administrator does in several tests: following the install page, and asking doctor."""

import itertools
import json
import re

from harness.cluster import wait

STATE = "/var/lib/slurm-nvl"


VERBS = {"enable": "start", "restart": "restart", "disable": "stop"}


def follow(cluster, block):
    """With the lab's stand-ins for systemctl, and a pause wherever a person would take one."""
    said = ""
    lines = block.splitlines()
    for kind, group in itertools.groupby(
        lines, lambda x: re.match("systemctl|scontrol rec|", x)[0]
    ):
        if kind == "systemctl":
            for line in group:
                verb, watcher = VERBS[line.split()[1]], "watch" in line
                cluster.lab.service("watcher" if watcher else "daemon", verb)
            if verb != "stop":
                wait("a pass", lambda: "heartbeat" in cluster.run("ls", STATE, root=True))
        elif kind:
            cluster.add_to_slurm_conf()
        else:
            said += cluster.run("timeout", "90", "bash", "-ec", "\n".join(group), root=True)
    return said


def findings(cluster):
    done = cluster.attempt("slurm-nvl", "doctor", "--json", root=True)
    checks = json.loads(done.stdout)["checks"]
    assert done.returncode == any(check["status"] == "failure" for check in checks)
    assert all(bool(check["fix"]) == (check["status"] != "ok") for check in checks)
    return {check["name"] for check in checks if check["status"] != "ok"}
