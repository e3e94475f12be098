"""Jobs that log each run and each task's work, and what those logs show.

The audits trust these logs over the product's records, since the tasks write them to a folder that
stays shared through any cut.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise

from harness.cluster import Cluster, names

FOLDER = "/tmp/drill"
TICK = 0.25  # seconds

# A tick starts no process: the wait is a read of a pipe to which nobody writes.
_WORK = f"""#!/bin/bash
task="$2 $SLURM_STEP_ID $SLURM_PROCID $SLURMD_NODENAME $EPOCHREALTIME"
while :; do
    [ -e "{FOLDER}/hang-$1" ] || echo "tick $task $EPOCHREALTIME" >>"{FOLDER}/log-$1"
    [ -e "{FOLDER}/finish-$1" ] || [ -e {FOLDER}/finish-all ] && exit 0
    read -t {TICK} <>{FOLDER}/silence
done
"""
_SCRIPT = f"""#!/bin/bash
umask 0; shopt -s dotglob nullglob
me=@NAME@${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}} run=$EPOCHREALTIME
limit=$((SLURM_JOB_END_TIME - SLURM_JOB_START_TIME))
read _ _ held _ <<<"$SLURM_NVL_NODES"  # in a job with standbys: all of its nodes
start=${{held:+$SLURM_JOB_START_TIME}} held=${{held:-$SLURM_JOB_NODELIST}}
echo "run $run $held $limit $start" >>"{FOLDER}/log-$me"
[ ! -e "{FOLDER}/hang-$me" ] || rm -f "{FOLDER}/hang-$me"
@LAUNCH@ {FOLDER}/work "$me" "$run" || exit
echo end "$run" "$EPOCHREALTIME" @FILES@ >>"{FOLDER}/log-$me"
exit @STATUS@
"""


@dataclass
class Task:
    step: str
    rank: int
    node: str
    ticks: list[float] = field(default_factory=list)

    def gaps(self, longer_than: float) -> list[tuple[float, float]]:
        return [(last, then) for last, then in pairwise(self.ticks) if then - last > longer_than]


@dataclass
class Run:
    """One run of a job. A swap adds tasks to it, even if its script is run again."""

    began: float
    nodes: set[str]
    limit: int  # seconds
    tasks: list[Task] = field(default_factory=list)
    ended: float | None = None  # when the script reached its last line, with its work done
    files: tuple[str, ...] = ()  # in its working folder at that time

    @property
    def last_sign(self) -> float:
        return max(self.began, self.ended or 0, *(task.ticks[-1] for task in self.tasks))

    def steps(self) -> list[tuple[float, set[str]]]:
        """Return the time of each step's first tick, and the nodes on which it worked."""
        steps: dict[str, list[Task]] = {}
        for task in self.tasks:
            steps.setdefault(task.step, []).append(task)
        return [(each[0].ticks[0], {task.node for task in each}) for each in steps.values()]


Logs = Mapping[str, Sequence[Run]]  # by job, the earliest run first


def install(lab: Cluster) -> None:
    lab.run("sh", "-ec", f"mkdir -m 777 {FOLDER}; mkfifo -m 666 {FOLDER}/silence", root=True)
    lab.write(f"{FOLDER}/work", _WORK, "755")


def script(name: str = "", launch: str = "srun", status: int = 0, list_files: bool = False) -> str:
    """Return a job that works until it is told to finish. Its log has its name, or else its id."""
    return (
        _SCRIPT.replace("@NAME@", name or "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}")
        .replace("@LAUNCH@", launch)
        .replace("@STATUS@", str(status))
        .replace("@FILES@", "*" if list_files else "")
    )


def finish(lab: Cluster, job: str = "all") -> None:
    lab.run("touch", f"{FOLDER}/finish-{job}")


def hang(lab: Cluster, job: str) -> None:
    """Have the job's tasks do no more work until its script runs again."""
    lab.run("touch", f"{FOLDER}/hang-{job}")


def working(lab: Cluster, job: str) -> set[str]:
    """Return the nodes on which the job has a task."""
    return lab.tasks(f"[a-z/]*bash {FOLDER}/work {job} [0-9.]*")


def read(lab: Cluster, job: str) -> list[Run]:
    return parse(lab.read(f"{FOLDER}/log-{job}"))


def parse(text: str) -> list[Run]:
    """Runs are told apart by when they began, as a controller's crash can lose Slurm's count."""
    runs: dict[str, Run] = {}
    by_start: dict[str, Run] = {}  # Slurm's, where a script can run twice in one allocation
    tasks: dict[tuple[str, ...], Task] = {}
    for line in text.split("\n")[:-1]:  # the last may be half written
        kind, began, *rest = line.split()
        if kind == "run":
            run = Run(float(began), names(rest[0]), int(rest[1]))
            runs[began] = by_start.setdefault(rest[2] if rest[2:] else began, run)
        elif kind == "end":
            runs[began].ended, runs[began].files = float(rest[0]), tuple(rest[1:])
        else:
            key = (began, *rest[:-1])
            if key not in tasks:
                tasks[key] = Task(rest[0], int(rest[1]), rest[2])
                runs[began].tasks.append(tasks[key])
            tasks[key].ticks.append(float(rest[-1]))
    return sorted(by_start.values(), key=lambda run: run.began)


def overlaps(logs: Logs, jobs: Iterable[str]) -> Iterator[str]:
    """Say where two runs of these jobs, or two tasks of one rank, worked at once.

    A run that is paused while the next one works, and is killed before it goes on, is no overlap.
    """
    runs = sorted(((job, run) for job in jobs for run in logs[job]), key=lambda each: each[1].began)
    for (job, old), (other, new) in combinations(runs, 2):
        if (seconds := old.last_sign - new.began) > 0:
            which = "its next run" if job == other else f"job {other}"
            yield f"job {job} still worked {seconds:.1f} s after {which} began at {new.began:.1f}"
    for job, run in runs:
        for first, second in combinations(run.tasks, 2):
            seconds = first.ticks[-1] - second.ticks[0]
            if first.rank == second.rank and seconds > 0:
                yield (
                    f"rank {first.rank} of job {job} still worked on {first.node} {seconds:.1f} s "
                    f"after it began anew on {second.node} at {second.ticks[0]:.1f}"
                )
