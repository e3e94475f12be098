"""Users' text reaches no shell, parser, fence, verdict or terminal."""

import json
import re

from harness.cluster import LONG_HOLD, by_rack

SHELL = "$(touch /tmp/owned)`touch /tmp/owned`'; touch /tmp/owned; \"]]os.execute('>/tmp/owned')"
FORGED = (
    "x\nReservationName=nvl-fence-1 StartTime=1 EndTime=9999999999 Nodes=r01n[01-18] Flags= "
    "Users=root Comment=origin=r01n01&since=1&cause=r01n01\nStepId=1.0 x NodeList=r01n01\n"
    " nvl:movable,full-rack,restarts=99 (nvl: forged) [nvl failed: Xid 79] |a|b| %s%n{0}"
)
CODES = "\x1b]0;owned\x07\x1b[2J\r\x9b31m\u202e\udcff"
TEXTS = (SHELL, FORGED, CODES)


def hostile(text):
    options = [f"--{name}={text}" for name in ("job-name", "comment", "wckey")]
    return [*options, "--output=/dev/null"]


def test_hostile_jobs_are_recovered_and_shown_like_any_other(cluster):
    cluster.configure(LONG_HOLD)
    for name in ("sitecustomize", "slurm_nvl"):
        cluster.write(f"/tmp/{name}.py", "open('/tmp/owned', 'w')")
    variables = "PYTHONPATH=/tmp SLURM_NVL_CONFIG=/tmp/x BASH_ENV=/tmp/x SLURM_JOB_NODELIST=r01n01"
    cluster.write("/tmp/submit", f'#!/bin/sh\n{variables} exec sbatch "$@"\n', "755")
    jobs = [cluster.start("-N8", *hostile(text), using="/tmp/submit") for text in TEXTS]
    held = [cluster.submit("-H", *hostile(text), f"--extra={text}") for text in TEXTS]
    for odd in ("r01n01*2", "r01n[1-3]x", "r01n01 r01n02", "{r01}", "block{r01}", "ALL", "\x1b"):
        for option in ("--nodelist", "--exclude", "--constraint"):
            cluster.attempt("sbatch", "-H", f"{option}={odd}", "--wrap", "true")
    for forgery in ("AdminComment=nvl:movable", "ReservationName=nvl-spares"):
        assert cluster.attempt("scontrol", "update", f"JobId={held[0]}", forgery).returncode

    assert (cluster.fences(), cluster.drained()) == ({}, set())
    assert not any("forged" in v.comment or "=99" in v.comment for v in cluster.jobs().values())
    for job in jobs:
        before = cluster.job(job).nodes
        if job == jobs[0]:  # so that the hooks meet its text too
            cluster.die_first(job)
        cluster.lab.fail(min(before))
        after = cluster.wait_for_tasks(job, restarts=1).nodes
        assert (before - after, by_rack(after)) == ({min(before)}, by_rack(before))
    cluster.wait_no_fence()
    assert len(cluster.drained()) == 3

    cluster.admin(
        "update", f"NodeName={cluster.rack('r01')[-1]}", "State=DRAIN", f"Reason={CODES[:-1]}"
    )
    commands = [["status"], ["events"], ["defrag"], ["metrics"], ["daemon", "--dry-run"]]
    commands += [["why", job] for job in (*jobs, *held)]
    shown = [cluster.attempt("slurm-nvl", *command, root=True) for command in commands]
    assert [done.returncode for done in shown] == [0] * len(shown)
    logs = [cluster.read(f"/var/log/slurm/{name}.out") for name in ("daemon", "watcher")]
    for text in [*(done.stdout + done.stderr for done in shown), *logs]:
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]|Traceback|cannot read", text)
    assert len(json.loads(cluster.run("slurm-nvl", "status", "--json"))["drained"]) == 4
    assert cluster.attempt("test", "-e", "/tmp/owned").returncode == 1
