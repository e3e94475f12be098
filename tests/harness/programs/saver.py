"""A synthetic job of ranks in lockstep, which saves to its kept folder and seldom to a shared one.

Usage: saver.py FOLDER. It is as trusting as a job can be: each rank deletes its previous file as
soon as it has a new one, and starts from its own newest without asking the others. In FOLDER:

    settings      JSON, read at each start; see SETTINGS
    starts        a line of JSON for each start of a rank
    steps         rank 0's steps, each with its run and its time
    result-RANK   its state once it has finished
    finish        the job finishes
    slow-RANK     the rank stops in the middle of its next save, and writes `saving`
    hang-RANK     the rank hangs before its next save, while the others make theirs
    pause-RANK    the rank waits before its next step, and writes `paused`
    poison        a rank that has started from a kept file hangs before its first step
"""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

SETTINGS = {
    "step_time": 0.1,
    "save_every": 10,
    "share_every": 10**6,
    "heed_every": 1,  # steps between looks for the checkpoint signal
    "paced": False,  # a usual save waits until the one before has a safe copy
    "bytes": 2**17,
    "patience": 600,
}


def advance(state: str, rank: int, step: int) -> str:
    return hashlib.sha256(f"{state} {rank} {step}".encode()).hexdigest()


def state_after(rank: int, steps: int) -> str:
    state = "0" * 64
    for step in range(1, steps + 1):
        state = advance(state, rank, step)
    return state


def append(path: Path, line: str) -> None:
    with open(path, "a") as file:
        file.write(f"{line}\n")


def put(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
    draft.write_text(text)
    draft.rename(path)


class Rank:
    def __init__(self, shared: Path) -> None:
        self.shared, self.kept = shared, Path(os.environ["SLURM_NVL_KEEP"])
        self.rank, self.ranks = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
        self.run = "{}.{}".format(
            *(os.getenv(name, "0") for name in ("SLURM_RESTART_COUNT", "SLURM_NVL_ATTEMPT"))
        )
        self.settings = SETTINGS | json.loads((shared / "settings").read_text())
        self.step, self.state = 0, "0" * 64

    def load(self) -> bool:
        """Return whether it has started from a kept file."""
        own = sorted(self.kept.glob("step-*.pt"))
        for path in (own or sorted(self.shared.glob(f"shared-*-{self.ranks - 1}")))[-1:]:
            self.step = int(path.stem.split("-")[1])
            path = path if own else self.shared / f"shared-{self.step:08}-{self.rank}"
            with open(path) as file:
                self.state = file.read(64)
        start = {"run": self.run, "rank": self.rank, "node": os.environ["SLURMD_NODENAME"]}
        sizes = {path.name: path.stat().st_size for path in self.kept.iterdir()}
        start |= {"step": self.step, "state": self.state, "files": sizes, "at": time.time()}
        append(self.shared / "starts", json.dumps(start | {"path": str(self.kept)}))
        return bool(own)

    def save(self) -> None:
        while (self.shared / f"hang-{self.rank}").exists():
            time.sleep(600)
        draft = self.kept / "writing"  # a name that does not say that it is temporary
        with open(draft, "wb") as file:
            file.write(self.state.encode())
            file.flush()
            if (self.shared / f"slow-{self.rank}").exists():
                put(self.shared / "saving", str(self.step))
                time.sleep(600)
            file.write(bytes(self.settings["bytes"] - len(self.state)))
        earlier = set(self.kept.glob("step-*.pt"))
        for path in earlier - {draft.replace(self.kept / f"step-{self.step:08}.pt")}:
            path.unlink()

    def await_a_copy(self, since: float) -> None:
        record = Path(os.environ["SLURM_NVL_KEEP_RECORD"])
        while not any(
            each["safe"] and each["saved"] > since
            for each in json.loads(record.read_text())["generations"]
        ):
            time.sleep(0.1)

    def share(self) -> None:
        """The last rank's file comes last, and so shows that the others are there."""
        for turn in (self.rank < self.ranks - 1, self.rank == self.ranks - 1):
            if turn:
                put(self.shared / f"shared-{self.step:08}-{self.rank}", self.state)
            self.meet()

    def meet(self, word: str = "") -> str:
        """Wait for the other ranks, and return rank 0's word."""
        self.meetings += 1
        name = f"{self.run}-{self.meetings}"
        (self.shared / "meetings" / f"{self.run}-{self.meetings - 2}-{self.rank}").unlink(True)
        put(self.shared / "meetings" / f"{name}-{self.rank}", word)
        deadline = time.monotonic() + self.settings["patience"] * (1 if self.meetings > 1 else 20)
        paths = [self.shared / "meetings" / f"{name}-{rank}" for rank in range(self.ranks)]
        while not all(path.exists() for path in paths):
            if time.monotonic() > deadline:
                sys.exit("a rank is missing")
            time.sleep(0.02)
        return paths[0].read_text()

    def work(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
        self.meetings, finish, saved_at = 0, self.shared / "finish", 0.0
        if self.load() and (self.shared / "poison").exists():
            time.sleep(600)
        while True:
            heeds = self.step % self.settings["heed_every"] == 0
            told = heeds and signal.SIGUSR1 in signal.sigpending()
            word = self.meet("save" if told else "finish" if finish.exists() else "")
            if word == "save":
                return self.save()
            if word == "finish":
                return put(self.shared / f"result-{self.rank}", f"{self.step} {self.state}")
            while (self.shared / f"pause-{self.rank}").exists():
                put(self.shared / "paused", str(self.step))
                time.sleep(0.1)
            time.sleep(self.settings["step_time"])
            self.step += 1
            self.state = advance(self.state, self.rank, self.step)
            if self.rank == 0:
                print("step", self.step, flush=True)
                append(self.shared / "steps", f"{self.run} {self.step} {time.time()}")
            if self.step % self.settings["save_every"] == 0:
                if saved_at and self.settings["paced"]:
                    self.await_a_copy(saved_at)
                saved_at = time.time()
                self.save()
            if self.step % self.settings["share_every"] == 0:
                self.share()


if __name__ == "__main__":
    Rank(Path(sys.argv[1])).work()
