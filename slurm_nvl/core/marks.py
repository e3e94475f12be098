"""What we record on a job. It lives in AdminComment, which the job's owner cannot write.

site's own text nvl:segment=16,restarts=1 (nvl: restarted after r01n05 failed)
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

_TOKEN = re.compile(r"(?:^| )nvl:(\S*)(?: \(nvl: ([^()]*)\))?")


@dataclass(frozen=True)
class Marks:
    segment: int = 0
    borrow: bool = False
    full_rack: bool = False
    movable: bool = False
    restarts: int = 0  # by us; Slurm's own count includes evictions and the owner's requeues
    moved: int = 0  # when we last put the job in one of our reservations
    home: str = ""  # the site's reservation, while the job is in a fence instead
    priority: int = 0  # its own, while it has a higher one to get ahead in that reservation
    note: str = ""  # the last thing that the owner was told
    site_text: str = ""

    @classmethod
    def parse(cls, comment: str) -> Marks:
        found = _TOKEN.search(comment)
        if not found:
            return cls(site_text=comment)
        given = dict(item.partition("=")[::2] for item in found[1].split(","))

        def number(name: str) -> int:
            return int(given[name]) if re.fullmatch("[0-9]{1,18}", given.get(name, "")) else 0

        return cls(
            segment=number("segment"),
            borrow="borrow" in given,
            full_rack="full-rack" in given,
            movable="movable" in given,
            restarts=number("restarts"),
            moved=number("moved"),
            home=unquote(given.get("home", "")),
            priority=number("priority"),
            note=found[2] or "",
            site_text=comment[: found.start()] + comment[found.end() :],
        )

    def __str__(self) -> str:
        values = {"segment": self.segment, "restarts": self.restarts, "moved": self.moved}
        values["priority"] = self.priority
        items = [f"{name}={value}" for name, value in values.items() if value]
        items += (
            ["borrow"] * self.borrow + ["full-rack"] * self.full_rack + ["movable"] * self.movable
        )
        items += [f"home={quote(self.home)}"] * bool(self.home)
        note = f" (nvl: {self.note})" if self.note else ""
        return " ".join(filter(None, [self.site_text, f"nvl:{','.join(items)}{note}"]))
