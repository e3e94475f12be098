"""The racks of a lab, one line each. Letters carry the meaning, and colour only helps."""

from __future__ import annotations

from collections.abc import Mapping

from rich.text import Text

from harness.cluster import Cluster

LEGEND = "T training job   R rival   s spare   X failed   . free"

_STYLES = {"T": "bold green", "R": "bold magenta", "s": "cyan", "X": "bold red", ".": "dim"}


def picture(cluster: Cluster, letters: Mapping[str, str]) -> Text:
    """`letters` has the letter of each job id."""
    states, jobs = cluster.node_states(), cluster.jobs()
    marks = dict.fromkeys(cluster.spares(), "s")
    for job, letter in letters.items():
        marks |= dict.fromkeys(jobs[job].nodes if jobs[job].state == "RUNNING" else (), letter)
    marks |= {node: "X" for node, flags in states.items() if flags & {"drain", "down"}}
    text = Text()
    for rack in cluster.lab.spec.inventory.racks:
        text.append(f"    {rack.name} ")
        for node in rack.nodes:
            text.append(" " + (mark := marks.get(node, ".")), _STYLES[mark])
        text.append("\n")
    shown = (f"{letter} is {jobs[job].state}" for job, letter in letters.items())
    return text.append(f"    {', '.join(shown)}\n" if letters else "")
