"""Two controllers, each with a daemon and a state folder of its own."""

import json
import time

import pytest

from administrator import findings
from harness.cluster import wait
from harness.story import Story
from slurm_nvl.lab.layout import USER
from slurm_nvl.model.hostlist import fold

STATE = "/var/spool/slurmctld"
EARLIER = "/tmp/earlier"
SHARED = f"{STATE}/slurm-nvl"
# The backup is a machine by its name, its address, its pid file and its /var/lib/slurm-nvl.
BACKUP = """
hostname backup
mount --no-mtab -t tmpfs -o mode=700,uid=$(id -u slurm) backup /var/lib/slurm-nvl
exec setpriv --reuid=slurm --regid=slurm --clear-groups "$@"
"""


def on_the_backup(lab, log, *command):
    start = 'cd / && setsid "$@" </dev/null >"/var/log/slurm/$0" 2>&1 &'
    machine = "unshare", "--uts", "--mount", "--propagation=unchanged", "sh", "-ec", BACKUP, "sh"
    lab.run("sh", "-c", start, log, *machine, *command, root=True)


@pytest.fixture
def pair(small):
    small.lab.service("daemon", "stop")
    small.lab.service("slurmctld", "stop")
    small.write("/etc/hosts", small.read("/etc/hosts") + "127.0.0.2 backup\n")
    conf = small.read("/etc/slurm/slurm.conf")
    hosts = "SlurmctldHost=lab(127.0.0.1)\n"
    both = f"{hosts}SlurmctldHost=backup(127.0.0.2)\nSlurmctldTimeout=20\n"
    small.write(
        "/etc/slurm/slurm.conf",
        conf.replace(hosts, f"{both}CommunicationParameters=NoCtldInAddrAny\n"),
    )
    small.write("/etc/slurm/backup.conf", "Include slurm.conf\nSlurmctldPidFile=/tmp/backup.pid\n")
    small.lab.service("slurmctld", "start")
    wait("the nodes", lambda: "unknown" not in set().union(*small.node_states().values()))
    small.add_to_slurm_conf()
    backup = "slurmctld", "-D", "-f", "/etc/slurm/backup.conf"
    on_the_backup(small, "backup-slurmctld.out", *backup)
    wait("both", lambda: small.attempt("scontrol", "ping").stdout.count("is UP") == 2)
    yield small
    print(small.attempt("sh", "-c", "tail -n 30 /var/log/slurm/backup*", root=True).stdout)


def copy_state(lab, source, to):
    script = 'mkdir -p "$1" && cd "$0" && cp -p job_state node_state resv_state "$1"'
    lab.run("sh", "-c", script, source, to, root=True)


def is_saved(lab, word, file):
    return lab.attempt("grep", "-qa", word, f"{STATE}/{file}", root=True).returncode == 0


def saved_story(lab):
    """A job and its rival, with a copy of Slurm's state from before any fault."""
    story = Story(lab)
    story.add_rival()
    wait("Slurm to save that", lambda: is_saved(lab, "rival", "job_state"))
    copy_state(lab, STATE, EARLIER)
    return story


def kill_the_primary(lab, lose_state):
    lab.lab.service("daemon", "kill")
    lab.lab.service("slurmctld", "kill")
    if lose_state:
        copy_state(lab, EARLIER, STATE)


@pytest.mark.parametrize(
    "saved", ["the fence", pytest.param("nothing", marks=pytest.mark.thorough)]
)
def test_the_primary_and_its_daemon_are_killed_in_a_recovery(pair, saved):
    """Slurm saves its state every five seconds, so the backup may know nothing of the fault."""
    lab, said = pair, lambda: pair.read("/var/log/slurm/backup-daemon.out")
    let_jobs_end = lab.stall_epilogs()
    lab.hold_all_spares()
    # The lease then runs out by the time that the backup takes over, as with the defaults of both.
    lab.configure("daemon: {command_timeout: 4}")
    lab.configure("guardrails: {drains_per_hour: 2, percent_drained: 50}")
    wait("the lease", lambda: lab.read(f"{SHARED}/history.json"))
    on_the_backup(lab, "backup-daemon.out", "slurm-nvl", "daemon")
    wait("it to stand by", lambda: "standing by: the daemon on lab acts" in said())
    assert "failover" not in findings(lab)

    # A drain that only the history remembers.
    spare = max(lab.spares())
    lab.lab.fail(spare)
    wait("its drain", lab.drained)
    wait("its record", lambda: spare in json.loads(lab.read(f"{SHARED}/history.json"))["drains"])
    lab.lab.repair(spare)
    wait("the spares", lambda: len(lab.spares()) == 2)

    story = saved_story(lab)
    lab.lab.fail(victim := sorted(story.nodes)[4])
    lab.wait_state(story.job, "COMPLETING")
    assert said().endswith("the daemon on lab acts\n"), said()
    if saved == "the fence":
        wait("Slurm to save the fence", lambda: is_saved(lab, "nvl-fence", "resv_state"))
    kill_the_primary(lab, lose_state=saved == "nothing")
    let_jobs_end()

    wait("the backup to finish it", lambda: "remove the fence" in said(), limit=180)
    job = lab.wait_for_tasks(story.job, restarts=1)
    assert (story.nodes - job.nodes, job.restarts) == ({victim}, 1)
    assert lab.output(story.job).count("run ") == 2
    assert (lab.job(story.rival).state, lab.drained()) == ("PENDING", {victim})

    lab.lab.fail(*lab.spares())  # the hour's third
    wait("the breaker", lambda: "nvl-paused" in lab.reservations())
    history = json.loads(lab.read(f"{SHARED}/history.json"))
    assert history["drains"].keys() == {spare, victim}


def fence_as_an_epilog_may(lab, story):
    """Whether a real one does depends on what the backup says in its first moments."""
    nodes = fold(story.nodes)
    made = lab.attempt(
        *("scontrol", "create", f"ReservationName=nvl-fence-{story.job}", f"Nodes={nodes}"),
        *("StartTime=now", "Duration=2", f"Users={USER}", "Flags=FLEX,IGNORE_JOBS"),
        f"Comment=origin={nodes}&since={int(time.time())}&cause=",
        root=True,
    )
    # Of one that is there already, Slurm says that it is a duplicate, or that the two overlap.
    return made.returncode == 0 or "Duplicate" in made.stderr or "overlaps" in made.stderr


@pytest.mark.parametrize("cause", ["fault", pytest.param("request", marks=pytest.mark.thorough)])
def test_a_lost_recovery_is_made_again_though_an_epilog_has_fenced_the_job_first(pair, cause):
    lab = pair
    let_jobs_end = lab.stall_epilogs()
    lab.configure("daemon: {command_timeout: 4}")
    story = saved_story(lab)
    victims = {sorted(story.nodes)[4]} if cause == "fault" else set()
    if victims:
        lab.lab.fail(*victims)
    else:
        lab.run("slurm-nvl", "restart", story.job)
    lab.wait_state(story.job, "COMPLETING")
    kill_the_primary(lab, lose_state=True)
    let_jobs_end()

    wait("a fence that names no cause", lambda: fence_as_an_epilog_may(lab, story), limit=90)
    on_the_backup(lab, "backup-daemon.out", "slurm-nvl", "daemon")
    job = lab.wait_for_tasks(story.job, restarts=1)
    assert (story.nodes - job.nodes, job.restarts, lab.drained()) == (victims, 1, victims)
    assert lab.output(story.job).count("run ") == 2
    assert lab.job(story.rival).state == "PENDING"
