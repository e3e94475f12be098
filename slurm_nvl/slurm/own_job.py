"""What a job can ask of Slurm about itself, with no more than its owner's rights."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from slurm_nvl.model.protocol import JobRequest, Tag, Wake
from slurm_nvl.model.snapshot import Job
from slurm_nvl.slurm import output
from slurm_nvl.slurm.backend import controller_start
from slurm_nvl.slurm.sbcast import Sbcast

_NO_CONTROLLER = "Connection reset|Zero Bytes|Unable to contact|Socket timed out|Unexpected message"


def srun_lost_the_controller(said: str, job: Job) -> bool:
    """Whether srun's output says that a step of this job never started, for want of slurmctld."""
    call = f"Unable to (confirm allocation|create step) for job {job.id}"
    return bool(re.search(f"^srun: error: {call}: ({_NO_CONTROLLER})", said, re.M))


def srun_was_too_early(said: str, job: Job) -> bool:
    """Whether srun lost the controller, or named a node that slurmctld has yet to hear from."""
    unheard = f"^srun: error: Unable to create step for job {job.id}: Memory required by task"
    return srun_lost_the_controller(said, job) or bool(re.search(unheard, said, re.M))


class Folders(NamedTuple):
    work: Path
    output: Path  # or the working one, if the output goes to no file


class OwnJob(Sbcast):
    def components(self, job_id: str) -> list[Job]:
        """Return the job, and then any other components of a heterogeneous one."""
        found = self._asked_for(job_id).values()
        own = (job for job in found if job_id in (job.id, job.het_leader))
        return sorted(own, key=lambda job: int(job.id))

    def ping(self, job: Job) -> None:
        """Have the controller call each of the job's nodes, and so learn which do not answer."""
        self.signal(job.handle, "URG", script=False)  # which programs ignore

    def comment(self, job: Job) -> str:
        reader = output.RecordReader(("JobID", "Comment"), lambda row: row)
        rows = self._read(reader, "squeue", f"--jobs={job.id}")
        return next((row["Comment"] for row in rows if row["JobID"] == job.id), "")

    def tag(self, job: Job, tag: Tag) -> str:
        """Put this before the job's own comment, in place of any other tag. Return that comment."""
        comment = self.comment(job) if job.own_comment is None else job.own_comment
        self.update_job(job, comment=f"{tag} {comment}".rstrip())
        return comment

    def request(self, job: Job, request: JobRequest) -> None:
        self.tag(job, request)
        if self._wake_port:
            from slurm_nvl.slurm.wake import wake_daemons

            wake_daemons(self._wake_port, Wake(job.id))

    def heir_of(self, job: Job, session: int, since: float) -> str:
        """Return the id of a new job with this one's name or script, sent from this Unix session.

        One that waits for another job does not count. With none, the id is empty.
        """
        fields = ("JobID", "Name", "Command", "AllocSID", "SubmitTime", "RestartCnt", "Dependency")
        rows = self._read(output.RecordReader(fields, lambda row: row), "squeue", "--me")
        own = {row["Command"] for row in rows if row["JobID"] == job.id} - {""}
        spooled = f"/job{int(job.id):05}/slurm_script"  # which is the script's $0
        for row in rows:
            is_new = row["RestartCnt"] == "0" and row["SubmitTime"].isdigit()
            is_new = is_new and row["JobID"] != job.id and int(row["SubmitTime"]) >= since
            is_free = not row["Dependency"]
            is_alike = row["Name"] == job.name or row["Command"] in own or spooled in row["Command"]
            if is_new and is_free and is_alike and row["AllocSID"] == str(session):
                return row["JobID"]
        return ""

    def forbid_requeue(self, job: Job) -> None:
        self._run("scontrol", "update", f"JobId={job.handle}", "Requeue=0")

    def errors_file(self, job: Job) -> str:
        """Return the path of the job's standard error, or "" if Slurm names none."""
        paths = self._paths(job.handle)
        # 26.05 leaves StdErr empty if errors go with the output.
        return paths.get("StdErr") or paths.get("StdOut", "")

    def folders(self, handle: str) -> Folders:
        paths = self._paths(handle)
        work, output = Path(paths.get("WorkDir", "/")), paths.get("StdOut", "/dev/null")
        return Folders(work, work if output.startswith("/dev/") else (work / output).parent)

    def _paths(self, handle: str) -> dict[str, str]:
        said = self._run("scontrol", "show", "job", handle)
        return dict(re.findall("^ +(StdErr|StdOut|WorkDir)=(.+)", said, re.M))

    def controller_started(self) -> int:
        """Return when the controller last started or was reconfigured, or 0 if it does not say."""
        return controller_start(self)
