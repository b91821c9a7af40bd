"""What every command does about the system's errors, and about a terminal that is not UTF-8."""

import errno
import io
import os
import subprocess
import sys

import pytest

from nanochat.common.errors import command
from nanochat.common.files import atomic, write_text


@pytest.mark.parametrize(
    ("number", "cure"), [(errno.ENOSPC, "Make room"), (errno.EROFS, "NANOCHAT_BASE_DIR"), (errno.EXDEV, "again")]
)
def test_a_failed_write_gives_the_cause_the_file_and_a_cure(tmp_path, number, cure):
    @command
    def main(argv):
        with atomic(tmp_path / "result.json"):
            raise OSError(number, os.strerror(number))

    with pytest.raises(SystemExit, match=cure) as stop:
        main([])
    assert stop.value.code.startswith(f"error: {os.strerror(number)}: {tmp_path / 'result.json'}. ")


def test_a_reader_that_leaves_early_is_no_error():
    program = "from nanochat.common.errors import command; command(lambda argv: print(input()))()"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        process.stdout.close()
        process.stdin.write(b"text\n")
        process.stdin.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def test_a_folder_in_a_files_place_is_named_and_the_temporary_file_is_not(tmp_path):
    with pytest.raises(SystemExit) as stop:
        command(lambda argv: write_text(tmp_path, "text"))([])
    assert stop.value.code == f"error: Is a directory: {tmp_path}. Name a file, and not a folder."


@pytest.mark.parametrize(
    ("encoding", "shown"), [("ascii", b"\\xb1 \\u4e2d caf\\ufffd\n"), ("cp1252", b"\xb1 \\u4e2d caf\\ufffd\n")]
)
def test_a_command_runs_in_any_encoding(monkeypatch, encoding, shown):
    log = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(log, encoding))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\x81"), encoding))
    command(lambda argv: print("± 中", sys.stdin.read(), flush=True))([])
    assert log.getvalue() == shown
