"""nvl-sbatch, nvl-salloc and nvl-srun: Slurm's own, with the job cut into segments.

Each ends with an exec of the real command, so output, exit status and signals are that command's.
Only nvl-srun in a job with standbys stays, as its supervisor.
Whatever is slow to import is imported only where it is needed.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from slurm_nvl.model import watch
from slurm_nvl.model.errors import NvlError, Refused, SlurmError, UsageError
from slurm_nvl.submit import hints, script, tools
from slurm_nvl.submit.options import CommandLine, Component, Unreadable
from slurm_nvl.submit.policy import load_policy
from slurm_nvl.submit.request import Submission

# Set in a job that may have standbys. Only there is the controller asked whether it has.
_STANDBY_VARIABLES = ("SLURM_NVL_STANDBY", "NVL_STANDBY")


def main(arguments: Sequence[str] | None = None, tool: str = "sbatch") -> None:
    wrapper = _Wrapper(tools.tool(tool), sys.argv[1:] if arguments is None else arguments)
    try:
        wrapper.run()
    except NvlError as error:
        wrapper.say(f"error: {error}")
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)


def salloc() -> None:
    main(tool="salloc")


def srun() -> None:
    main(tool="srun")


class _Wrapper:
    def __init__(self, tool: tools.Tool, words: Sequence[str]) -> None:
        self._tool, self._words = tool, list(words)
        self._script = ("", b"")
        self._directives: list[Component] = []
        self._help_text = ""  # the real command's, once it has been needed
        self._variables: dict[str, str] = {}  # to add to the real command's

    def say(self, message: str) -> None:
        print(f"nvl-{self._tool.name}: {message}", file=sys.stderr)

    def run(self) -> None:
        try:
            line = CommandLine(self._tool, self._words, self._real_help)
            if line.components[0].options.keys() & {"help", "usage", "version"}:
                return self._help(line.components[0])
            texts = [name for part in line.components for name in part.watch]
            if self._tool.name != "sbatch" and texts:
                raise UsageError(f"--nvl-{texts[0]} is only for a batch job: use nvl-sbatch")
            if self._is_to_be_supervised(line):
                return self._supervise(line)
            self._read_script(line)
            self._pass_watch_flags(line)
            submission = self._submission(line)
            warnings = self._check_as_slurm(submission) if line.explain else []
        except Unreadable:
            if self._has_hints() or self._is_beside_standbys():
                raise
            return self._exec_real(self._words)
        except Refused as refusal:
            self.say(f"refused: {refusal}{self._ways_out(refusal)}")
            sys.exit(refusal.exit_status)
        for notice in [*submission.notices, *warnings]:
            self.say(notice)
        if not line.explain:
            if self._tool.name == "salloc" and submission.parts[0].hints.get("standby"):
                self._variables[_STANDBY_VARIABLES[0]] = "1"  # which no plugin can do for salloc
            return self._exec_real(submission.words())
        from slurm_nvl.submit.explain import explanation

        return print(explanation(self._tool.name, submission, line.explain, warnings))

    def _is_beside_standbys(self) -> bool:
        """Whether this is an srun in a job that may have standbys, and not in a supervised step."""
        may_have = self._tool.name == "srun" and any(map(os.environ.get, _STANDBY_VARIABLES))
        return may_have and "SLURM_NVL_ATTEMPT" not in os.environ

    def _is_to_be_supervised(self, line: CommandLine) -> bool:
        own_job = os.environ.get("SLURM_JOB_ID")
        in_it = own_job and line.components[0].options.get("jobid", own_job) == own_job
        return bool(in_it) and self._is_beside_standbys() and not line.explain

    def _supervise(self, line: CommandLine) -> None:
        from slurm_nvl.job.srun import end_as
        from slurm_nvl.job.supervisor import on_all_nodes, supervise
        from slurm_nvl.submit.supervised import step_request

        given, path = (
            hints.from_environment(os.environ) | line.components[0].hints,
            self._real_path(),
        )
        variables = {os.fsdecode(k): os.fsdecode(v) for k, v in _original_environment().items()}
        ours: list[str] = []
        if given.get("off"):
            ours, variables = on_all_nodes(variables)
            variables["NVL_OFF"] = "1"  # for cli_filter.lua
        elif (
            code := supervise(lambda: step_request(line, path, variables), variables)
        ) is not None:
            end_as(code)
        os.environ.clear()
        os.environ.update(variables)
        parts = ((":", *part.words, *part.command) for part in line.components)
        return self._exec_real(ours + [word for words in parts for word in words][1:])

    def _pass_watch_flags(self, line: CommandLine) -> None:
        """Pass on the hints that are text, in a SLURM_ variable: --export cannot drop those."""
        flags = self._directives[0].watch if self._directives else {}
        flags = flags | (watch.from_variables(os.environ) if self._tool.name == "sbatch" else {})
        for part in line.components:
            flags |= part.watch
        if watch.kept_under(flags):
            line.components[0].hints["keep"] = 1
        if flags:
            import json

            self._variables[watch.WRAPPED] = json.dumps(flags | {"host": os.uname().nodename})
        elif watch.WRAPPED in os.environ:
            self._variables[watch.WRAPPED] = ""

    def _submission(self, line: CommandLine) -> Submission:
        return Submission(line, os.environ, self._directives, load_policy())

    def _check_as_slurm(self, submission: Submission) -> list[str]:
        """Raise Refused if Slurm would reject the request, or else return any warnings."""
        from slurm_nvl.submit.rejections import doubts, rejections, script_fault

        found = [each for part in submission.parts for each in rejections(part)]
        release = None if all(each.by_every_release for each in found) else self._release()
        for each in found:
            if each.by_every_release or (release and each.since <= release < each.before):
                raise each.refusal()
        warnings = [] if release else [str(each) for each in found]
        warnings += [part.standbys.notice for part in submission.parts if part.standbys]
        warnings += [doubt for part in submission.parts for doubt in doubts(self._tool, part)]
        name, text = self._script
        # With nothing on standard input, the question was about the command line alone.
        if (text or os.path.isfile(name)) and (fault := script_fault(text)):
            warnings.append(f"Slurm would not run {name!r}, as {fault}")
        return warnings

    def _release(self) -> tuple[int, int] | None:
        """Return the release of the real command, or None if it cannot be told."""
        import re

        found = re.search(r"(\d+)\.(\d+)", self._ask_the_real_one("--version"))
        return (int(found[1]), int(found[2])) if found else None

    def _real_help(self) -> str:
        self._help_text = self._help_text or self._ask_the_real_one("--help")
        return self._help_text

    def _ask_the_real_one(self, option: str) -> str:
        """Return what the real command prints for this option, or "" if it cannot be run."""
        import subprocess

        try:
            words, nothing = [self._real_path(), option], subprocess.DEVNULL
            said = subprocess.check_output(words, stdin=nothing, stderr=nothing, timeout=5)
        except (SlurmError, OSError, subprocess.SubprocessError):
            return ""
        return os.fsdecode(said)

    def _has_hints(self) -> bool:
        flags = any(word.startswith("--nvl") for word in self._words)
        return flags or b"--nvl" in self._script[1] or bool(hints.from_environment(os.environ))

    def _read_script(self, line: CommandLine) -> None:
        command = line.components[-1].command
        if self._tool.name != "sbatch" or any("wrap" in part.options for part in line.components):
            return
        if command or not line.explain or _is_piped():
            self._script = script.load(command)
            self._directives = script.directives(self._tool, *self._script)

    def _ways_out(self, refusal: Refused) -> str:
        """Return the user's command with each suggested fix, unless it would still be refused."""
        from slurm_nvl.submit.explain import shown

        at = len(self._words) - len(
            CommandLine(self._tool, self._words, self._real_help).components[-1].command
        )
        found = []
        for fix in refusal.fixes:
            words = [*self._words[:at], *fix, *self._words[at:]]
            try:
                self._check_as_slurm(
                    self._submission(CommandLine(self._tool, words, self._real_help))
                )
            except NvlError:
                continue
            found.append(f"\n  {shown([f'nvl-{self._tool.name}', *words])}")
        return "\nThese would work:" + "".join(found) if found else ""

    def _help(self, first: Component) -> None:
        if "version" not in first.options and os.path.basename(sys.argv[0]) != self._tool.name:
            from slurm_nvl.submit.explain import help_for

            print(help_for(self._tool.name), flush=True)
            if not _find_real(self._tool.name):
                return
        self._exec_real(first.words)

    def _real_path(self) -> str:
        if path := _find_real(name := self._tool.name):
            return path
        raise SlurmError(f"{name} is not on PATH: add it, or use --nvl-explain, which needs none")

    def _exec_real(self, words: list[str]) -> None:
        import signal

        name, path = self._tool.name, self._real_path()
        added = {key.encode(): value.encode() for key, value in self._variables.items()}
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execve(path, [name, *words], _original_environment() | added)
        except OSError as error:
            raise SlurmError(f"cannot run {path}: {error.strerror}") from None


def _is_piped() -> bool:
    """Whether a script is arriving on standard input. --nvl-explain waits only briefly for one."""
    import select

    try:
        return not os.isatty(0) and bool(select.select([0], [], [], 0.5)[0])
    except OSError:
        return False


def _find_real(name: str) -> str | None:
    """Return the first such command on PATH that is not our link, copy or shim."""
    for folder in os.environ.get("PATH", os.defpath).split(":"):
        path = os.path.join(folder or ".", name)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            try:
                with open(path, "rb") as file:
                    head = file.read(4096)
            except OSError:
                return path
            signs = ("slurm_nvl.submit.wrapper", f'nvl-{name} "$@"')
            if head[:2] != b"#!" or not any(sign.encode() in head for sign in signs):
                return path
    return None


def _original_environment() -> dict[bytes, bytes]:
    """Return the environment without the LC_CTYPE that Python adds, which a job would inherit."""
    environment = dict(os.environb)
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = [entry for entry in file.read().split(b"\0") if entry[:9] == b"LC_CTYPE="]
    except OSError:
        return environment
    environment.pop(b"LC_CTYPE", None)  # Python sets it under the C locale
    return environment | ({b"LC_CTYPE": entries[0][9:]} if entries else {})
