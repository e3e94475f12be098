"""The copies of a kept folder, with folders as nodes and real connections on the loopback."""

import os
import signal
import socket
from pathlib import Path

import pytest

from slurm_nvl.job.keep import connections, transfer
from slurm_nvl.job.keep.holder import NO_ROOM, Holder
from slurm_nvl.job.keep.listing import list_folder
from slurm_nvl.job.keep.record_file import read_record, write_record
from slurm_nvl.job.keep.room import Room, left_in_cgroup
from slurm_nvl.job.keep.store import Damaged, Store
from slurm_nvl.job.keep.tenancy import Exposed, Registration, Tenancy
from slurm_nvl.model.keep_protocol import Peers, Wanted
from slurm_nvl.model.keep_record import Generation, KeepRecord, SaveHistory
from slurm_nvl.views.kept_folder import explain_kept_folder

SECRET, LARGE = "secret", os.urandom(2**20)


@pytest.fixture(autouse=True)
def on_the_loopback(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    create_server = socket.create_server
    monkeypatch.setattr(
        socket, "create_server", lambda at, **_: create_server(("localhost", at[1]))
    )
    before = signal.signal(signal.SIGIO, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGIO, before)


class Node:
    def __init__(self, folder):
        folder.mkdir()
        self.name, self.store = folder.name, Store(str(folder))
        self.files, self.holder = Path(self.store.files), Holder(self.store, self.name, SECRET)
        self.address = connections.serve(SECRET, lambda *both: transfer.send(self.store, *both))

    def keep(self, generation):
        self.holder.keep(generation, list_folder(str(self.files), {})[0])

    def contents(self):
        def of(path):
            if path.is_symlink():
                return os.readlink(path)
            found = path.stat()
            return path.is_file() and (path.read_bytes(), found.st_mode, found.st_mtime_ns)

        return {str(path.relative_to(self.files)): of(path) for path in self.files.rglob("*")}


def meet(working, *others):
    addresses = {node.name: node.address for node in (*working, *others)}
    for node in working:
        node.holder.meet(Peers([each.name for each in working], [1, 0], addresses))


@pytest.fixture
def nodes(tmp_path):
    """The first has saved, and the second has a copy. The third has then taken the first's rank."""
    first, partner, standby = (Node(tmp_path / name) for name in "abc")
    meet([first, partner])
    (first.files / "step 1/empty").mkdir(parents=True)
    (first.files / "step 1/large").write_bytes(LARGE)
    (first.files / os.fsdecode(b"--odd\n\xff")).write_text("small")
    (first.files / "step 1/large").chmod(0o440)
    (first.files / "latest").symlink_to("step 1")
    (tmp_path / "outside").write_text("not the job's")
    (first.files / "outside").symlink_to(tmp_path / "outside")
    first.keep(1)
    partner.holder.copy_wards(1)
    meet([standby, partner], first)
    return first, partner, standby


def damage(node):
    (blob,) = [path for path in Path(node.store.blobs).iterdir() if path.stat().st_size > 99]
    blob.chmod(0o600)
    blob.write_bytes(LARGE[::-1])


def test_a_folder_comes_back_as_it_was_with_nothing_else_and_no_link_followed(nodes):
    first, partner, standby = nodes
    (standby.files / "another's").write_text("")
    standby.holder.restore(1, ["b"])
    assert standby.contents() == first.contents() and len(first.contents()) == 6
    assert len(os.listdir(partner.store.blobs)) == 2


def test_a_save_outlives_the_jobs_deleting_it_and_rewriting_a_small_file(nodes):
    first, _, _ = nodes
    before = first.contents()
    (first.files / "step 1/large").unlink()
    (first.files / os.fsdecode(b"--odd\n\xff")).write_text("other")
    first.holder.restore(1, [])
    assert first.contents() == before


def test_a_damaged_copy_is_passed_over_and_with_no_sound_one_the_folder_is_empty(nodes):
    first, partner, standby = nodes
    damage(partner)
    standby.holder.restore(1, ["a", "b"])
    assert standby.contents() == first.contents()
    damage(first)
    damage(standby)
    with pytest.raises(OSError, match="no sound copy of rank 0's files"):
        standby.holder.restore(1, ["a", "b"])
    assert not standby.contents()


def test_a_copy_that_is_cut_short_is_not_listed(nodes, monkeypatch):
    _, partner, standby = nodes
    run_tar = transfer._run_tar

    def cut_short(store, options, source, output, names=None):
        if store is partner.store:
            return run_tar(store, options, source, output, names.partition(b"\n")[0])
        return run_tar(store, options, source, output, names)

    monkeypatch.setattr(transfer, "_run_tar", cut_short)
    with pytest.raises(OSError, match="did not arrive whole"):
        standby.holder.restore(1, ["b"])
    assert (standby.store.manifests(), standby.contents()) == ([], {})


def test_a_file_is_sent_once_and_pruned_with_its_last_generation(nodes):
    first, partner, _ = nodes
    meet([first, partner])
    blobs = {path: path.stat().st_ctime_ns for path in Path(partner.store.blobs).iterdir()}
    (first.files / "new").write_text("")
    first.keep(2)
    partner.holder.copy_wards(2)
    partner.holder.prune([2], also_strays=True)
    assert all(path.stat().st_ctime_ns == at for path, at in blobs.items())
    assert (partner.store.manifests(), len(os.listdir(partner.store.blobs))) == ([(2, 0)], 3)
    partner.holder.prune([], also_strays=True)
    assert not os.listdir(partner.store.blobs)


def test_files_that_are_open_or_temporary_are_not_finished_and_a_changed_one_is_not_kept(nodes):
    first, _, _ = nodes
    (first.files / "next.tmp").mkdir()
    (first.files / "next.tmp/inside").write_text("")
    os.mkfifo(first.files / "pipe")
    with open(first.files / "open", "w"):
        finished, unfinished = list_folder(str(first.files), {})
    assert (set(unfinished), len(finished)) == ({"next.tmp", "next.tmp/inside", "open"}, 6)
    finished, _ = list_folder(str(first.files), {})
    (first.files / "open").write_text("more")
    with pytest.raises(Damaged):
        first.holder.keep(2, finished)


def test_the_copies_give_way_to_the_jobs_next_save(nodes, monkeypatch):
    _, partner, _ = nodes
    partner.holder.note_a_save(100)
    monkeypatch.setattr(Room, "free", lambda self: 100)
    assert not partner.holder.give_way(between_saves=False)
    assert partner.holder.give_way(between_saves=True) == NO_ROOM
    assert not os.listdir(partner.store.blobs)


def test_a_cgroups_cache_of_files_counts_as_room_and_its_files_in_memory_do_not(tmp_path):
    uses = "shmem 500\ninactive_file 30\nactive_file 20\n"
    for name, text in (("max", "1000\n"), ("current", "900\n"), ("stat", uses)):
        (tmp_path / f"memory.{name}").write_text(text)
    assert left_in_cgroup(tmp_path) == 150


def test_files_go_only_to_one_who_has_the_secret(nodes):
    first, _, _ = nodes
    with connections.ask(first.address, SECRET, Wanted(1, 0)) as connection:
        assert b"large" in connections.receive(connection)
    with pytest.raises(ConnectionError):
        connections.ask(first.address, "a guess", Wanted(1, 0))


def test_a_folder_is_refused_if_it_is_a_link_or_open_to_others_or_on_shared_storage(tmp_path):
    (tmp_path / "target").mkdir(0o700)
    (tmp_path / "link").symlink_to("target")
    for name, mode in (("readable", 0o755), ("open", 0o777)):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(mode)
    for name in ("link", "readable", "open/job"):
        with pytest.raises(Exposed):
            Tenancy.for_a_keeper(str(tmp_path / name), "a", str(tmp_path))
    Tenancy.for_a_keeper(str(tmp_path / "job"), "a", str(tmp_path))
    with pytest.raises(OSError, match="is shared by several nodes"):
        Tenancy.for_a_keeper(str(tmp_path / "job"), "b", str(tmp_path))


def test_no_caretaker_gets_a_folder_that_has_a_keeper(tmp_path):
    (registry := tmp_path / "registry").mkdir()
    folder = str(tmp_path / "new/job")
    tenancy = Tenancy.for_a_keeper(folder, "a", str(registry))
    tenancy.register(Registration(folder, "1", "a", SECRET, "", ("a", 1), []))
    with pytest.raises(BlockingIOError):
        Tenancy.for_a_caretaker(str(next(registry.iterdir())))
    tenancy.remove()
    assert list(tmp_path.rglob("*")) == [registry]


def test_a_record_that_another_user_could_have_written_is_not_read(tmp_path):
    path, record = str(tmp_path / "record"), KeepRecord(secret=SECRET)
    os.symlink(tmp_path / "target", path)
    write_record(path, record)
    assert (read_record(path), os.listdir(tmp_path)) == (record, ["record"])
    assert read_record(path, owner=os.getuid() + 1) is None
    os.chmod(path, 0o620)
    assert read_record(path) is None


def test_the_first_format_of_the_record_opens_and_is_explained(tmp_path):
    (path := tmp_path / "record").touch(0o600)
    path.write_text(
        """{"format": 1, "cluster": "lab", "folder": "/dev/shm/f", "secret": "s",
        "coordinator": ["a", 1], "nodes": ["a", "b"], "addresses": {"a": ["a", 2]},
        "generations": [{"number": 7, "saved": 100.0, "largest": 9, "holders": [["a", "b"], ["b"]],
        "safe": true, "restores": 1}], "history": {"counts": {"0 f": [1]}, "last": ["0 f"],
        "regular": []}, "emptied": "", "trouble": "on b, no room"}"""
    )
    record = read_record(str(path))
    assert record.generations == [Generation(7, 100, 9, [["a", "b"], ["b"]], True, 1)]
    assert record.history == SaveHistory({"0 f": [1]}, ["0 f"], [])
    assert list(explain_kept_folder(record, 142)) == [
        "The newest safe copy of its kept folder is 42 s old.",
        "Its last save was not copied: on b, no room.",
    ]
