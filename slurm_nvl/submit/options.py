"""A command line, read as Slurm's getopt reads it."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Sequence

from slurm_nvl.model import watch
from slurm_nvl.model.errors import UsageError
from slurm_nvl.submit import hints
from slurm_nvl.submit.tools import Tool


class Unreadable(UsageError):
    """A request that Slurm will reject too, in its own words."""


class Component:
    """One job, or one part of a heterogeneous one."""

    def __init__(self) -> None:
        self.options: dict[str, str] = {}  # by long name; the last one wins
        self.hints: hints.Hints = {}
        self.watch: watch.Flags = {}
        self.words: list[str] = []  # Slurm's own options, as typed
        self.command: list[str] = []  # the script or program, and its arguments
        # For each option: its name, its words, and any other options bundled into its first word.
        self.typed: list[tuple[str, list[str], list[str]]] = []

    def words_without(self, names: Collection[str]) -> list[str]:
        kept = (others if name in names else words for name, words, others in self.typed)
        return [word for words in kept for word in words]


class CommandLine:
    def __init__(self, tool: Tool, words: Sequence[str], help: Callable[[], str] = str) -> None:
        """`help` returns the real command's --help, which lists the options of SPANK plugins."""
        self.tool, self._help = tool, help
        self.components = [Component()]
        self.explain = ""
        self._words, self._next = words, 0
        queue = self._queue()
        for word in queue:
            part = self.components[-1]
            # srun has a command for each component. The others have one, which takes the rest.
            if word == ":" and (tool.name == "srun" or not part.command):
                self.components.append(Component())
            elif part.command or word in ("-", "--") or not word.startswith("-"):
                part.command.append(word)
            elif word.partition("=")[0] == "--nvl-explain":
                self.explain = word.partition("=")[2].lower() or "text"
            elif (name := word.partition("=")[0].removeprefix("--nvl-")) in watch.NAMES:
                flag, equals, value = word.partition("=")
                part.watch |= watch.checked(name, value if equals else next(queue, ""), flag)
            elif word.startswith("--nvl"):
                part.hints |= hints.read_flag(word, queue)
            else:
                self._option(word, queue, part)
        if self.explain not in ("", "text", "json"):
            raise UsageError("--nvl-explain has no such format: use it alone, or with =json")

    def _queue(self) -> Iterator[str]:
        while self._next < len(self._words):
            self._next += 1
            yield self._words[self._next - 1]

    def _option(self, word: str, queue: Iterator[str], part: Component) -> None:
        words = [word]
        name, value = self._long(word) if word.startswith("--") else self._short(word, part)
        known = self.tool.takes_value
        if value is None and (known[name] if name in known else self._value_follows(word)):
            value = next(queue, None)
            if value is None:
                raise Unreadable(f"{word} needs a value")
            words.append(value)
        name = "ntasks-per-node" if name == "tasks-per-node" else name
        part.options[name] = value or ""
        part.words += words
        bundled = word.removesuffix(value or "" if len(words) == 1 else "")[:-1]
        part.typed.append((name, words, [bundled] if word[1] != "-" and bundled != "-" else []))

    def _long(self, word: str) -> tuple[str, str | None]:
        name, equals, value = word[2:].partition("=")
        if name not in self.tool.takes_value:
            matches = [known for known in self.tool.takes_value if known.startswith(name)]
            name = matches[0] if len(matches) == 1 else name
        return name, value if equals else None

    def _short(self, word: str, part: Component) -> tuple[str, str | None]:
        """Read a bundle such as -vN32: record its switches, and return its last option."""
        for index, letter in enumerate(word[1:], 2):
            option = self.tool.short.get(letter, letter)
            if option.endswith(("=", "?")):
                return option[:-1], word[index:] or None
            part.options[option] = ""
        return option, ""

    def _value_follows(self, option: str) -> bool:
        """Return whether an option that we do not know, such as a SPANK plugin's, has a value.

        For sbatch and salloc the next word is its value, unless it looks like the thing to run.
        """
        following = self._words[self._next : self._next + 1]
        if not following or following[0][:1] in "-:":
            return False
        if self.tool.name == "srun":
            return self._takes_a_value(option, following[0])
        if self.tool.name == "salloc":
            return not find_program(following[0], os.X_OK)
        if not os.path.isfile(path := find_program(following[0], os.R_OK) or following[0]):
            return not os.path.exists(path) or os.path.isdir(path)
        try:
            with open(path, "rb") as file:
                return file.read(2) != b"#!"
        except OSError:
            return True

    def _takes_a_value(self, option: str, following: str) -> bool:
        """Look the option up in srun's help, as the command may exist only in an image."""
        import re

        listed = re.search(rf"^ {{1,6}}{re.escape(option)}(\[?=\S*)?(?:\s|$)", self._help(), re.M)
        if listed and not re.fullmatch(r"=\[[^]]*]", listed[1] or ""):  # which may be optional
            return (listed[1] or "").startswith("=")
        if "--" in self._words[self._next :]:
            return True
        raise Unreadable(
            f"cannot tell whether {following[:40]!r} is the command or the value of {option[:40]}: "
            "put -- before the command"
        )


def find_program(name: str, mode: int) -> str | None:
    """Return the path of such a file in the current folder, or else on PATH, or None."""
    folders = [""] if "/" in name else ["", *os.environ.get("PATH", "").split(":")]
    paths = (os.path.join(folder, name) for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, mode)), None)
