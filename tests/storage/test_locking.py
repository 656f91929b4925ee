"""Two runs do not interleave, whatever locks the disk has."""

import errno
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import locket
import numpy as np
import pytest

import propagate
from propagate import PropagateError
from propagate.storage import draft, lease
from propagate.storage.lease import Busy, DiskFolder, Lease
from tests.support import command, finish, listing, read, start, write

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="replaces flock")

WITHOUT_FLOCK = """
import errno, fcntl, sys, time
from propagate.storage import draft
from propagate_cli.main import run
def refuse(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = refuse
draft.Draft.sync = lambda self: print("ready", flush=True) or time.sleep(120)
run()
"""


@pytest.fixture
def no_flock(monkeypatch, request):
    def refuse(*_):
        raise OSError(getattr(request, "param", errno.ENOSYS), "no locks here")

    monkeypatch.setattr("fcntl.flock", refuse)


@pytest.fixture
def brisk(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.02)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.5)


@pytest.mark.parametrize("no_flock", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP], indirect=True)
@pytest.mark.parametrize("name", ["t.tif", "t.nc", "t.zarr"])
def test_a_disk_with_no_locks_can_be_written(no_flock, name):
    write("a.tif", np.ones((4, 5), "u1"))
    command(f"calc a a=a.tif -o {name} --report r.json")
    command(f"calc a*2 a=a.tif -o {name} --overwrite")
    assert (propagate.open(name) == 2).all()
    assert listing() == ["a.tif", "r.json", name]


@pytest.mark.parametrize("has_flock_here", [False, True])
def test_a_second_run_is_refused_until_the_first_is_killed(request, has_flock_here):
    if not has_flock_here:
        request.getfixturevalue("no_flock")
    write("a.tif", np.ones((4, 5), "u1"))
    Path("slow.py").write_text(WITHOUT_FLOCK)
    first = start("calc a a=a.tif -o t.tif", "slow")
    try:
        assert first.stdout.readline() == "ready\n"
        assert "another run is writing" in command("calc a*2 a=a.tif -o t.tif", 1)
    finally:
        first.kill()
    finish(first, -9)
    command("calc a*2 a=a.tif -o t.tif")
    assert (read("t.tif") == 2).all()
    assert listing() == ["a.tif", "slow.py", "t.tif"]


def test_of_many_that_find_a_lease_expired_one_takes_it(brisk, monkeypatch):
    dead = Lease(DiskFolder("."), "t.tif")
    dead.acquire()
    dead.abandon()
    leases = [Lease(DiskFolder("."), "t.tif") for _ in range(8)]

    def tries(one):
        try:
            one.acquire()
        except Busy:
            return False
        monkeypatch.setattr(lease, "EXPIRY_SECONDS", 60)  # it is alive, however busy the machine
        return True

    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(tries, leases))
    assert sum(won) == 1
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
    with pytest.raises(Busy):  # it had only been frozen
        dead.require_held()
    dead.release()
    leases[won.index(True)].require_held()
    leases[won.index(True)].release()
    assert listing() == []


def test_a_lease_that_is_given_up_meanwhile_is_taken(brisk, monkeypatch):
    first, second = (Lease(DiskFolder("."), "t.tif") for _ in range(2))
    first.acquire()
    first.abandon()
    monkeypatch.setattr(lease, "pause", lambda seconds: first.release())
    second.acquire()
    assert listing() == ["lease-0"]
    second.release()


def test_where_each_machine_has_its_own_locks_the_run_that_was_cleared_away_fails(monkeypatch):
    monkeypatch.setattr(locket, "lock_file", lambda *args, **options: threading.Lock())
    path = os.path.abspath("t.tif")
    with draft.drafted(path) as first, draft.drafted(path) as second:
        os.makedirs(os.path.dirname(first.path))
        for one, text in ((first, "first"), (second, "second")):
            Path(one.path).write_text(text)
        with pytest.raises(PropagateError, match="another run"):
            first.publish(overwrite=True)
        second.publish(overwrite=True)
    assert (listing(), Path("t.tif").read_text()) == (["t.tif"], "second")


def test_no_lock_is_left_where_an_open_file_cannot_be_removed(monkeypatch):
    """As on Windows."""
    held, real_lock, real_remove = set(), locket.lock_file, os.remove

    class Watched:
        def __init__(self, path, **options):
            self.path, self.lock = path, real_lock(path, **options)

        def acquire(self):
            self.lock.acquire()
            held.add(self.path)

        def release(self):
            self.lock.release()
            held.remove(self.path)

    def remove(path, **options):
        if any(one.endswith(path) for one in held):
            raise PermissionError(13, "it is being used by another process")
        real_remove(path, **options)

    monkeypatch.setattr(locket, "lock_file", Watched)
    for name in ("remove", "unlink"):
        monkeypatch.setattr(os, name, remove)
    propagate.save(np.ones((4, 5)), "t.tif", report="r.json")
    assert listing() == ["r.json", "t.tif"]


def test_a_lock_on_a_file_that_was_removed_meanwhile_does_not_count(monkeypatch):
    """The holder ends just after this run has opened the file, and a third one begins."""
    real, others = locket.lock_file, []

    class Overtaken:
        def __init__(self, path, **options):
            self.path = path

        def acquire(self):
            monkeypatch.setattr(locket, "lock_file", real)
            os.remove(self.path)
            others.append(real(self.path))
            others[0].acquire()

        def release(self):
            pass

    monkeypatch.setattr(locket, "lock_file", Overtaken)
    with pytest.raises(Busy), draft.drafted(os.path.abspath("t.tif")):
        pass
    assert listing(".t.tif.partial") == ["lock"]
    others[0].release()
