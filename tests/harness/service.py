"""The service of docs/users/launchers.md, with synthetic workers and a client that never rests."""

from __future__ import annotations

import itertools
import re
from pathlib import Path
from typing import NamedTuple

from harness import pytorch
from harness.cluster import Cluster, wait
from slurm_nvl.lab.layout import USER_HOME

WORKERS = ("prefill-0", "prefill-1", "decode-0", "decode-1")


class Answer(NamedTuple):
    at: float
    node: str  # "-" if the request was dropped


def recipe(with_words: str, name: str = "launchers", language: str = "bash") -> str:
    """Return the script that has these words on a page for users."""
    page = Path(__file__).parents[2] / f"docs/users/{name}.md"
    blocks: list[str] = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)
    return next(block for block in blocks if with_words in block)


class Service:
    def __init__(self, cluster: Cluster, standbys: bool = True) -> None:
        """Start it and its client, and wait until every worker answers."""
        self._cluster, script = cluster, recipe("router.py")
        pytorch.copy_programs(cluster)
        cluster.run("ln", "-sf", "/usr/bin/python3", "/usr/local/bin/python", root=True)
        if not standbys:
            script = script.replace("nvl-srun", "srun").replace("standby=1", "standby=0")
        self.job = cluster.submit(script=script, using="nvl-sbatch")
        asking = f"python client.py workers-{self.job}/router {' '.join(WORKERS)}"
        self._client = cluster.run(
            "sh", "-c", f"{asking} >answers-{self.job} 2>&1 </dev/null & echo $!"
        )
        self.nodes = {worker: self.next_answer(worker, 0).node for worker in WORKERS}

    def stop(self) -> None:
        if (client := int(self._client)) > 1:
            self._cluster.run("kill", str(client))
        self._cluster.run("scancel", self.job)

    def answers(self, worker: str, since: float) -> list[Answer]:
        rows = map(str.split, self._cluster.read(f"{USER_HOME}/answers-{self.job}").splitlines())
        found = (Answer(float(row[0]), row[2]) for row in rows if row[1:2] == [worker])
        return [answer for answer in found if answer.at > since]

    def next_answer(self, worker: str, since: float, limit: float = 90) -> Answer:
        """Wait for the worker's first answer since then that follows a dropped request."""

        def found() -> Answer | None:
            answers = self.answers(worker, since)
            pairs = itertools.pairwise(answers)
            return next((b for a, b in pairs if a.node == "-" != b.node), None)

        return wait(f"an answer of {worker}", found, limit)

    def dropped(self, worker: str, since: float) -> int:
        return sum(answer.node == "-" for answer in self.answers(worker, since))
