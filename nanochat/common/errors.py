"""Mistakes that the user can mend, and how commands report them."""

import difflib
import errno
import functools
import io
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

Main = Callable[[list[str] | None], None]
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
OTHER_FOLDER = "choose another folder (NANOCHAT_BASE_DIR sets the base directory)"
CURES = {
    errno.ENOSPC: f"Make room on that disk, or {OTHER_FOLDER}.",
    errno.EDQUOT: f"Delete some of your files on that disk, or {OTHER_FOLDER}.",
    errno.EFBIG: f"Raise the limit with `ulimit -f`, or {OTHER_FOLDER}.",
    errno.EROFS: f"Mount that disk for writing, or {OTHER_FOLDER}.",
    errno.EACCES: f"Change the permissions, or {OTHER_FOLDER}.",
    errno.EPERM: f"Change the owner or the permissions, or {OTHER_FOLDER}.",
    errno.ENOENT: "Check the path.",
    errno.EISDIR: "Name a file, and not a folder.",
    errno.ENOTDIR: "A part of that path is a file. Check the path.",
    errno.EEXIST: "Move that out of the way, or choose another path.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
    errno.EMFILE: "Raise the limit with `ulimit -n`.",
    errno.ENOMEM: "Close other programs, or use a machine with more memory.",
    errno.EIO: "Check the disk, or the connection to it.",
}


class UserError(Exception):
    """The message gives the cause and the cure. Commands print it without a traceback."""


class Stopped(Exception):
    """A signal has ended the work, in good order."""


def say(message: str) -> None:
    """On stderr, since stdout may be the command's product, and from the first rank only."""
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else all of them."""
    known = list(known)
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."


def explain(error: Exception) -> str:
    """The system's errors get their cause in words, the file, and a cure. Others say all that themselves."""
    if not isinstance(error, OSError) or not error.errno or not error.strerror:
        return str(error)
    place = f": {error.filename}" if error.filename else ""
    cure = CURES.get(error.errno, "Put that right, and run this again.")
    return f"{error.strerror}{place}. {cure}"


def _tolerate_any_encoding() -> None:
    """Escape what the terminal or the log file has no character for, and replace input that cannot be decoded."""
    for stream, errors in ((sys.stdout, "backslashreplace"), (sys.stdin, "replace")):
        if isinstance(stream, io.TextIOWrapper):
            with suppress(io.UnsupportedOperation):  # a program that calls `main` may have read from it already
                stream.reconfigure(errors=errors)


def command(main: Main) -> Callable[..., None]:
    """Make `main(argv)` exit with one message on a user's mistake."""

    @functools.wraps(main)
    def wrapped(argv: list[str] | None = None) -> None:
        _tolerate_any_encoding()
        try:
            main(argv)
            sys.stdout.flush()
        except BrokenPipeError:  # whatever read the output has had enough, as `head` does
            sys.stdout = None  # or Python would try to flush it again as it exits
            sys.exit(128 + signal.SIGPIPE)
        except (UserError, OSError) as error:
            if os.environ.get("LOCAL_RANK", "0") != "0":
                # Usually every rank meets the same mistake. Rank 0 reports it, and torchrun then stops the others.
                time.sleep(10)
            sys.exit(f"error: {explain(error)}")
        except (KeyboardInterrupt, Stopped):
            sys.exit(130)

    return wrapped
