"""Just enough of sbatch's command line to find our flags, the job's size and the script."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from slurm_nvl.core.errors import UsageError, suggest

_SHORT = dict(
    pair.split("=")
    for pair in """A=account a=array B=extra-node-info b=begin C=constraint c=cpus-per-task D=chdir
    d=dependency e=error F=nodefile G=gpus h=help i=input J=job-name k=no-kill L=licenses M=clusters
    m=distribution N=nodes n=ntasks o=output p=partition Q=quiet q=qos S=core-spec t=time V=version
    w=nodelist x=exclude""".split()
)
# Long options whose value may be the next word.
_WITH_VALUE = frozenset(
    """account acctg-freq array autocomplete batch bb bbf begin chdir cluster cluster-constraint
    clusters comment constraint container container-id container-type context core-spec
    cores-per-socket cpu-freq cpus-per-gpu cpus-per-task deadline delay-boot dependency
    distribution error exclude export export-file extra extra-node-info gid gpu-bind gpu-freq gpus
    gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint input job-name
    kill-on-invalid-dep licenses mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu
    mem-update mincpus network nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-gpu
    ntasks-per-node ntasks-per-socket ntasks-per-tres open-mode output partition prefer priority
    profile qos reservation resources segment signal sockets-per-node switches tasks-per-node
    thread-spec threads-per-core time time-min tmp tres-bind tres-per-task uid wait-all-nodes wckey
    wrap""".split()
)
_OTHERS = frozenset(
    """consolidate-segments contiguous exclusive external get-user-env help hold ignore-pbs nice
    no-kill no-requeue oom-kill-step overcommit oversubscribe parsable propagate quiet reboot
    requeue resv-ports spread-job spread-segments stepmgr test-only usage use-min-nodes verbose
    version wait""".split()
)
_KNOWN = _WITH_VALUE | _OTHERS

NUMBER_HINTS = ("tp", "cp", "ep", "etp")
SWITCH_HINTS = ("full-rack", "borrow", "movable", "off")
_HINT_FLAGS = [f"--nvl-{name}" for name in (*NUMBER_HINTS, *SWITCH_HINTS, "explain")]


@dataclass
class CommandLine:
    options: dict[str, str] = field(default_factory=dict)  # by long name; the last one wins
    hints: dict[str, str] = field(default_factory=dict)  # without "--nvl-"
    passed: list[str] = field(default_factory=list)  # sbatch's own options, as typed
    rest: list[str] = field(default_factory=list)  # the script and its arguments
    heterogeneous: bool = False


def parse(words: Sequence[str]) -> CommandLine:
    line, queue = CommandLine(), iter(words)
    for word in queue:
        if word == ":":
            line.heterogeneous = True
            line.passed.append(word)
        elif word == "--" or word == "-" or not word.startswith("-"):
            line.rest = [word, *queue]
        elif word.startswith("--nvl"):
            _hint(word, queue, line)
        else:
            line.passed.append(word)
            name, value = _long(word) if word.startswith("--") else _short(word)
            if value is None and name in _WITH_VALUE:
                value = next(queue, None)
                if value is None:
                    raise UsageError(f"{word} needs a value")
                line.passed.append(value)
            line.options[name] = value or ""
    return line


def _long(word: str) -> tuple[str, str | None]:
    name, equals, value = word[2:].partition("=")
    matches = [known for known in _KNOWN if known.startswith(name)]
    if name not in _KNOWN and len(matches) == 1:
        name = matches[0]
    return name, value if equals else None


def _short(word: str) -> tuple[str, str | None]:
    """The last option of a bundle such as -vN32."""
    for index, letter in enumerate(word[1:], 2):
        name = _SHORT.get(letter, letter)
        if name in _WITH_VALUE or name == "no-kill":
            return name, word[index:] or None
    return name, None


def _hint(word: str, queue: Iterator[str], line: CommandLine) -> None:
    flag, equals, value = word.partition("=")
    if flag not in _HINT_FLAGS:
        raise UsageError(f"unknown option {flag!r}: {suggest(flag, _HINT_FLAGS)}")
    name = flag.removeprefix("--nvl-")
    if not equals:
        value = next(queue, "") if name in NUMBER_HINTS else "text" if name == "explain" else "1"
    line.hints[name] = checked_hint(name, value, flag)


def checked_hint(name: str, value: str, spelled: str) -> str:
    """A hint's value in one spelling: a number, a format, or "1" and "" for on and off."""
    value = value.strip().lower()
    if name in NUMBER_HINTS:
        if not re.fullmatch("0*[1-9][0-9]{0,5}", value):
            raise UsageError(f"{spelled} is {value!r}: give a number of GPUs from 1 to 999999")
    elif name == "explain":
        if value not in ("text", "json"):
            raise UsageError(f"{spelled} is {value!r}: use --nvl-explain or --nvl-explain=json")
    elif value in ("1", "yes", "true", "on", "0", "no", "false", "off"):
        return "1" if value in ("1", "yes", "true", "on") else ""
    else:
        raise UsageError(f"{spelled} is {value!r}: use 1 or 0")
    return value
