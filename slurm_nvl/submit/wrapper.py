"""nvl-sbatch: sbatch, with the job cut into segments that suit its parallel groups."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import sys
from collections.abc import Sequence

from slurm_nvl.config import load_config
from slurm_nvl.core.errors import FileError, NvlError, Refused, SlurmError
from slurm_nvl.core.segments import Decision
from slurm_nvl.submit import options, request, script
from slurm_nvl.submit.options import CommandLine

MAX_SCRIPT_BYTES = 64 * 2**20

_HELP = """\
Usage: nvl-sbatch [--nvl-OPTION...] [SBATCH-OPTION...] [SCRIPT [ARGUMENT...]]

  --nvl-tp N, --nvl-cp N   GPUs in a tensor-parallel and a context-parallel group
  --nvl-ep N, --nvl-etp N  the same for experts, and for tensors within an expert
  --nvl-full-rack          use a rack's spares too, and go without their protection
  --nvl-borrow             also run on idle spares, and be requeued when one is needed
  --nvl-movable            agree to be moved; no feature acts on this yet
  --nvl-off                choose no segment
  --nvl-explain[=json]     show what would be submitted, and submit nothing

They also work on '#NVL' lines of the script, and as NVL_TP, NVL_FULL_RACK and so on.
"""


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        _run(options.parse(sys.argv[1:] if arguments is None else arguments))
    except NvlError as error:
        _say(f"refused: {error}" if isinstance(error, Refused) else f"error: {error}")
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _say(message: str) -> None:
    print(f"nvl-sbatch: {message}", file=sys.stderr)


def _run(line: CommandLine) -> None:
    if line.options.keys() & {"help", "usage", "version"}:
        if "version" not in line.options:
            print(_HELP, flush=True)
            if not _sbatch():
                return
        _become_sbatch(line.passed)
    job = request.merge(line, os.environ, _directives(line))
    decision = request.judge(job, load_config())
    words = [*line.passed, *_added(job, decision), *line.rest]
    notices = [*request.unknown_variables(os.environ), *decision.notices]
    for notice in () if "quiet" in job.options else notices:
        _say(notice)
    if form := line.hints.get("explain"):
        print(_explanation(decision, words, form))
    else:
        _become_sbatch(words)


def _directives(line: CommandLine) -> CommandLine:
    """Read the script. One that can be read only once is handed on to sbatch from memory."""
    at = int(line.rest[:1] == ["--"])
    path = line.rest[at] if line.rest[at:] else None
    if "wrap" in line.options or (not path and "explain" in line.hints and _nothing_piped()):
        return CommandLine()
    if path and not os.path.exists(path):
        path = shutil.which(path, os.R_OK) or path  # sbatch searches PATH too
    name = path or "standard input"
    try:
        with open(path or 0, "rb", closefd=bool(path)) as file:
            text = file.read(MAX_SCRIPT_BYTES + 1)
    except OSError as error:
        raise FileError(name, f"cannot read the script: {error.strerror}") from None
    if len(text) > MAX_SCRIPT_BYTES:
        raise FileError(name, "a script over 64 MiB is refused: move its data to another file")
    if not (path and os.path.isfile(path)) and "explain" not in line.hints:
        copy = os.memfd_create("script", 0)
        with open(copy, "wb", closefd=False) as file:
            file.write(text)
        os.lseek(copy, 0, os.SEEK_SET)
        if path:
            line.rest[at] = f"/dev/fd/{copy}"
        else:
            os.dup2(copy, 0)
    return script.directives(name, text)


def _nothing_piped() -> bool:
    """An explanation needs no script, so it does not wait long for one."""
    import select

    try:
        return os.isatty(0) or not select.select([0], [], [], 0.5)[0]
    except OSError:
        return True


def _added(job: CommandLine, decision: Decision) -> list[str]:
    """Our options. They go last, where they win. The plugin moves the marks out of --extra."""
    words = []
    if decision.segment and "segment" not in job.options:
        sizes, asked = decision.sizes, job.options.get("nodes")
        stepped = len(sizes) > 2 and sizes == tuple(
            range(sizes[0], sizes[-1] + 1, decision.segment)
        )
        nodes = (
            f"{sizes[0]}-{sizes[-1]}:{decision.segment}" if stepped else ",".join(map(str, sizes))
        )
        words += [f"--nodes={nodes}"] * (nodes != asked) + [f"--segment={decision.segment}"]
    marks: list[str] = [name for name in ("borrow", "movable") if name in job.hints]
    marks += ["full-rack"] * decision.full_rack
    left_alone = not decision.segment and decision.sizes[-1:] > (1,)
    marks += ["off"] * ("off" in job.hints or left_alone)
    if marks:
        extra = f"{job.options.get('extra', '')} nvl:{','.join(marks)}"
        words.append(f"--extra={extra.lstrip()}")
    return words


def _explanation(decision: Decision, words: list[str], form: str) -> str:
    nodes = decision.sizes[0] if decision.sizes else None
    if form == "json":
        import json

        return json.dumps(
            {
                "nodes": nodes,
                "segment": decision.segment,
                "reason": decision.reason,
                "notices": decision.notices,
                "command": ["sbatch", *words],
            }
        )
    command = os.fsencode(shlex.join(["sbatch", *words])).decode(errors="replace")
    return (
        f"nodes:   {nodes or 'unknown'}\n"
        f"segment: {decision.segment or 'none'} ({decision.reason})\n"
        f"command: {command}"
    )


def _sbatch() -> str | None:
    """The first sbatch on PATH that is not this program under another name."""
    me = os.path.realpath(sys.argv[0])
    found = (shutil.which("sbatch", path=folder or ".") for folder in os.get_exec_path())
    return next((path for path in found if path and os.path.realpath(path) != me), None)


def _become_sbatch(words: list[str]) -> None:
    path = _sbatch()
    if not path:
        raise SlurmError("sbatch is not on PATH: add it, or use --nvl-explain, which needs none")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(path, ["sbatch", *words])
    except OSError as error:
        raise SlurmError(f"cannot run {path}: {error.strerror}") from None
