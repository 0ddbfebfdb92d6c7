"""Whatever stops a save, the last good file stays."""

import errno
import fcntl
import os
import resource
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ruda.record import (
    RecorderError,
    files,
    load_any,
)
from tests.record.helpers import assert_same, module_tree, run_python, values_of
from tests.record.saving import NEW, OLD, RECORDERS, save


@pytest.fixture(params=RECORDERS)
def path(request, tmp_path):
    """A good file of each format."""
    save(OLD, tmp_path / request.param)
    return tmp_path / request.param


def assert_holds(path, values):
    assert_same(values_of(load_any(path)), values)


def run_child(code, path):
    """Run `code` and then the save of NEW in a process of its own."""
    imports = "import ctypes, os, resource, signal, sys; from pathlib import Path"
    script = [imports, "from tests.record.saving import NEW, save", code]
    return run_python("-c", "\n".join([*script, "save(NEW, Path(sys.argv[1]))"]), path)


# With its default action, SIGXFSZ ends the process in the middle of a write, with no cleanup.
KILL_IN_WRITE = """
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
"""
KILL_AT_LAST_RENAME = """
def kill(event, arguments):
    if event == "os.rename" and Path(arguments[1]).name == Path(sys.argv[1]).name:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill)
"""
# Root ignores permissions until it gives up its capabilities.
OBEY_PERMISSIONS = """
if os.geteuid() == 0:
    header = (ctypes.c_uint32 * 2)(0x20080522, 0)
    assert ctypes.CDLL(None).capset(header, (ctypes.c_uint32 * 6)()) == 0
"""


def test_kills_leave_the_old_file_and_no_growing_litter(path):
    count = len(os.listdir(path.parent))
    kills = [(KILL_IN_WRITE, signal.SIGXFSZ), (KILL_AT_LAST_RENAME, signal.SIGKILL)]
    for code, number in kills:
        assert run_child(code, path).returncode == -number
        assert_holds(path, OLD)
        assert len(list(path.parent.glob(".ruda-*"))) == 1
    save(NEW, path)
    assert_holds(path, NEW)
    assert len(os.listdir(path.parent)) == count


def test_a_write_that_runs_out_of_room_leaves_the_old_file(path):
    before = sorted(os.listdir(path.parent))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(RecorderError, match=r"cannot save.*File too large"):
            save(NEW, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_holds(path, OLD)
    assert sorted(os.listdir(path.parent)) == before


def test_a_full_disk_that_shows_only_at_the_sync_leaves_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = sorted(os.listdir(path.parent))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RecorderError, match=r"No space left.*free some space") as caught:
        save(NEW, path)
    assert caught.value.__cause__.errno == errno.ENOSPC
    assert_holds(path, OLD)
    assert sorted(os.listdir(path.parent)) == before


def test_a_read_only_folder_leaves_the_old_file(path):
    path.parent.chmod(0o555)
    try:
        error = run_child(OBEY_PERMISSIONS, path).stderr.splitlines()[-1]
    finally:
        path.parent.chmod(0o755)
    assert "RecorderError: cannot save" in error
    assert "Permission denied; check the permissions" in error
    assert_holds(path, OLD)


def test_an_overflow_found_halfway_leaves_the_old_file(path):
    recorder = type(RECORDERS[path.name])("half")
    with pytest.raises(RecorderError, match="inf in float16"):
        recorder.save(module_tree({**NEW, "last": np.array([1e5])}), path)
    assert_holds(path, OLD)
    assert not list(path.parent.glob(".ruda-*"))


def test_each_file_is_synced_before_its_rename_and_the_folder_after(path, monkeypatch):
    events = []
    fsync, replace = os.fsync, os.replace

    def noting_fsync(descriptor):
        events.append(("sync", os.fstat(descriptor).st_ino))
        fsync(descriptor)

    def noting_replace(source, target):
        events.append(("rename", os.stat(source).st_ino))
        replace(source, target)

    monkeypatch.setattr(os, "fsync", noting_fsync)
    monkeypatch.setattr(os, "replace", noting_replace)
    save(NEW, path)
    expected = []
    for file in [*sorted(set(path.parent.iterdir()) - {path}), path]:
        inode = file.stat().st_ino
        expected += [("sync", inode), ("rename", inode), ("sync", path.parent.stat().st_ino)]
    assert events == expected


def test_concurrent_saves_leave_one_whole_record(path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: save(dict.fromkeys("ab", np.full(3, n)), path), range(12)))
    values = values_of(load_any(path))
    assert_same(values["a"], values["b"])


def test_a_running_save_is_not_swept_away(tmp_path):
    with files.replacing(tmp_path / "slow") as temporary:
        temporary.write_text("kept")
        save(OLD, tmp_path / "model.ruda")
    assert (tmp_path / "slow").read_text() == "kept"


def test_a_new_file_has_the_default_mode_and_a_replaced_one_keeps_its_own(path):
    (path.parent / "plain").touch()
    assert path.stat().st_mode == (path.parent / "plain").stat().st_mode
    path.chmod(0o640)
    save(NEW, path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def modes(folder):
    return {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_every_file_of_a_set_keeps_its_mode_and_is_hidden_until_then(path, mode, monkeypatch):
    stages, replace = [], os.replace

    def noting_replace(source, target):
        stages.append(source.parent.stat().st_mode & 0o077)
        replace(source, target)

    for file in path.parent.iterdir():
        file.chmod(mode)
    monkeypatch.setattr(os, "replace", noting_replace)
    save(NEW, path)
    assert (modes(path.parent), set(stages)) == ({mode}, {0})


@pytest.mark.parametrize("private", ["*.json", "*.safetensors"])
def test_new_shards_are_as_private_as_any_part_of_the_old_set(private, tmp_path):
    save(OLD, tmp_path / "model.safetensors.index.json")
    next(tmp_path.glob(private)).chmod(0o600)
    save(NEW, tmp_path / "model.safetensors.index.json")
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("*.safetensors")} == {0o600}


def test_a_replaced_file_keeps_its_owner_and_group(path):
    owner = (
        (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), max(os.getgroups() or [os.getegid()]))
    )
    for file in path.parent.iterdir():
        os.chown(file, *owner)
    save(NEW, path)
    assert {(x.stat().st_uid, x.stat().st_gid) for x in path.parent.iterdir()} == {owner}


@pytest.fixture
def held_open(path, monkeypatch):
    """As on Windows, `path` cannot be replaced until the save has waited for so many seconds."""
    replace, waits = os.replace, []

    def hold(seconds):
        def denying_replace(source, target):
            if target == path and sum(waits) < seconds:
                raise PermissionError(errno.EACCES, "Access is denied")
            replace(source, target)

        monkeypatch.setattr(os, "replace", denying_replace)
        monkeypatch.setattr(files.time, "sleep", waits.append)
        return waits

    return hold


def test_a_save_waits_for_a_brief_reader(path, held_open):
    held_open(0.5)
    save(NEW, path)
    assert_holds(path, NEW)


@pytest.mark.parametrize(("mode", "cause"), [(0o644, "has it open"), (0o444, "read-only")])
def test_a_file_that_stays_denied_gets_the_real_cause(path, held_open, mode, cause):
    path.chmod(mode)
    waits, before = held_open(60), sorted(os.listdir(path.parent))
    with pytest.raises(RecorderError, match=cause) as caught:
        save(NEW, path)
    assert isinstance(caught.value.__cause__, PermissionError) and 1 < sum(waits) < 2
    assert_holds(path, OLD)
    assert sorted(os.listdir(path.parent)) == before


@pytest.fixture
def macos(monkeypatch):
    """The files that got F_FULLFSYNC and fsync, on a drive that answers the first with `code`."""

    def pretend(code):
        full, plain = [], []

        def control(descriptor, command):
            assert command == 51
            if code:
                raise OSError(code, os.strerror(code))
            full.append(os.fstat(descriptor).st_ino)

        monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        monkeypatch.setattr(fcntl, "fcntl", control)
        monkeypatch.setattr(os, "fsync", lambda x: plain.append(os.fstat(x).st_ino))
        return full, plain

    return pretend


@pytest.mark.parametrize("code", [0, errno.ENOTSUP])
def test_macos_flushes_the_drive_where_it_can(path, macos, code):
    full, plain = macos(code)
    save(NEW, path)
    inodes = {file.stat().st_ino for file in (path.parent, *path.parent.iterdir())}
    assert (set(full), set(plain)) == ((set(), inodes) if code else (inodes, set()))


def test_a_failed_flush_on_macos_is_not_passed_over(path, macos):
    macos(errno.EIO)
    with pytest.raises(RecorderError, match="Input/output error"):
        save(NEW, path)
    assert_holds(path, OLD)


def test_a_save_makes_missing_folders_and_follows_a_link(tmp_path):
    target, link = Path(tmp_path, "runs", "1", "model.ruda"), tmp_path / "model.ruda"
    save(OLD, target)
    link.symlink_to(target)
    save(NEW, link)
    assert link.is_symlink()
    assert_holds(target, NEW)


def test_a_pipe_is_neither_replaced_nor_waited_for(tmp_path):
    os.mkfifo(tmp_path / "model.ruda")
    with pytest.raises(RecorderError, match="not a regular file"):
        save(OLD, tmp_path / "model.ruda")
    with pytest.raises(RecorderError, match="not a regular file"):
        load_any(tmp_path / "model.ruda")
