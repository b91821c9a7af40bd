"""What HumanEval's programs cannot do, tried on scratch files and a listener of the test's own."""

import os
import select
import socket
import time

import pytest

from nanochat.evals import sandbox

CHANGES = [
    "os.remove(file)",
    "open(file, 'a').write('x')",
    "open(file + '.new', 'w')",
    "os.truncate(file, 0)",
    "os.open(file, os.O_RDONLY | os.O_TRUNC)",
    "os.rename(file, 'taken')",
    "os.link(file, 'hard'); open('hard', 'w')",
    "os.symlink(file, 'soft'); open('soft', 'w')",
    "os.mkdir(file + '.folder')",
    "os.chmod(file, 0o777)",
    "os.fchmod(os.open(file, os.O_RDONLY), 0o777)",
    "os.chown(file, os.getuid(), -1)",
    "os.utime(file, (0, 0))",
    "os.setxattr(file, 'user.note', b'x')",
    "subprocess.run(['/bin/rm', file], check=True)",
]
ORDINARY_PROGRAM = """
import collections, decimal, hashlib, math, os, random, re, tempfile, threading, typing
assert len(hashlib.md5(b"a").hexdigest()) == 32 and random.random() < 1
print("quiet", file=open(os.devnull, "w"))
os.mkdir("folder")
open("note", "w").write("x")
os.rename("note", "folder/note")
os.remove("folder/note")
tempfile.TemporaryFile().write(b"x")
thread = threading.Thread(target=print)
thread.start()
thread.join()
"""


@pytest.fixture(params=sandbox.METHODS)
def available(request, monkeypatch):
    """Whether this system has the method. Programs are run under it either way: without it, none may start."""
    monkeypatch.setattr(sandbox, "METHODS", [request.param])
    works = sandbox.confinement_method.__wrapped__() is not None
    monkeypatch.setattr(sandbox, "confinement_method", lambda: request.param)
    return works


def all_refused(statements):
    """A program that runs to its end only if each statement raises."""
    errors = "(OSError, subprocess.CalledProcessError)"
    attempts = [f"try: {statement}\nexcept {errors}: pass\nelse: raise SystemExit(1)\n" for statement in statements]
    return "import os, socket, subprocess\n" + "".join(attempts)


def test_an_ordinary_program_passes(available):
    assert sandbox.passes(ORDINARY_PROGRAM) == available


def test_no_file_outside_its_folder_changes(available, tmp_path):
    file = tmp_path / "kept"
    file.write_text("whole")
    before = file.stat()
    assert sandbox.passes(f"file = {str(file)!r}\n{all_refused(CHANGES)}") == available
    assert file.stat().st_ctime_ns == before.st_ctime_ns
    assert os.listdir(tmp_path) == ["kept"] and file.read_text() == "whole"


def test_no_listener_is_reached(available):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        attempts = [
            f"socket.create_connection({tcp.getsockname()}, 2)",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
        ]
        assert sandbox.passes(all_refused([*attempts, "socket.socket(socket.AF_UNIX)"])) == available
        assert select.select([tcp, udp], [], [], 0)[0] == []
        for attempt in attempts:
            exec(attempt)  # unconfined, they arrive
        time.sleep(0.05)
        assert len(select.select([tcp, udp], [], [], 2)[0]) == 2


def test_no_process_is_started_and_no_signal_is_sent(available):
    attempts = ["subprocess.run(['/bin/sh', '-c', ':'])", "os.fork()", "os.kill(os.getpid(), 0)"]
    assert sandbox.passes(all_refused(attempts)) == available


def test_a_method_that_confines_nothing_is_not_trusted(monkeypatch):
    monkeypatch.setattr(sandbox.inspect, "getsource", lambda module: "confine = print")
    assert sandbox.confinement_method.__wrapped__() is None
