"""The messages as they are spelled, and their page."""

import msgspec
import pytest

from pages import ROOT
from slurm_nvl.files.datagrams import decode, encode
from slurm_nvl.model import protocol
from slurm_nvl.model.causes import Cause
from slurm_nvl.model.protocol import (
    Call,
    Death,
    Died,
    JobRequest,
    Notice,
    Ping,
    Reminder,
    read_comment,
)
from slurm_nvl.slurm import derived


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("nvl-exited=5", Death(5, Died.SCRIPT)),
        ("nvl-stopped=5", Death(5, Died.STEP)),
        (f"{derived._FAILING}5", Death(5, Died.WORK)),
        ("nvl-restart=5:stall:7:a-1.b", JobRequest(5, Cause.STALL, 7, "a-1.b")),
        ("nvl-restart=5:quiet:7:", JobRequest(5, Notice.QUIET, 7)),
    ],
)
def test_a_tag_keeps_its_spelling_and_the_owners_text(word, message):
    assert (read_comment(f"{word} my own"), str(message)) == ((message, "my own"), word)


@pytest.mark.parametrize(
    "word",
    [
        "nvl-exited=soon",
        "nvl-restart=5:node-fault:7:a",  # which would win a job a new time limit, and the guard
        "nvl-restart=5:later:7:",
        "nvl-restart=5:stall:7:a;b",
    ],
)
def test_a_tag_that_cannot_be_read_asks_for_nothing(word):
    assert read_comment(f"{word} my own") == (None, "my own")


@pytest.mark.parametrize("comment", ["", "nvl-exited", "see nvl-exited=5"])
def test_any_other_comment_is_the_owners(comment):
    assert read_comment(comment) == (None, None)


def test_a_datagram_is_read_only_if_it_has_the_right_types():
    for message in (Reminder(), Call("t", 1.5, ("7",), True, ("a",)), Ping("a", None)):
        assert (decode(encode(message)), type(decode(encode(message)))) == (message, type(message))
    pack = msgspec.msgpack.encode
    assert decode(pack(["Ping", "a", 1, "from a later release"])) == Ping("a", 1)
    wrong = [[], 7, ["Ping"], ["Ping", 1, 1], ["Wake"], [["Ping"]], ["Call", "t", 1, [1]]]
    assert [decode(each) for each in (b"", b"\xc1", b"\x91\xa1\xff", *map(pack, wrong))] == [
        None
    ] * 10


def test_the_page_has_every_message():
    page = (ROOT / "docs/internals/protocol.md").read_text()
    messages = [name for name, each in vars(protocol).items() if hasattr(each, "_field_defaults")]
    assert len(messages) > 10
    assert [name for name in messages if f"`{name}`" not in page] == []
