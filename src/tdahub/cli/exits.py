"""How a command ends early: with one message, and a status that says why."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from tdahub._progress import notice
from tdahub.errors import TdahubError

# An upload in another thread cannot be cancelled. Every write is atomic, so leaving is safe.
_SECONDS_TO_TIDY_UP = 5.0
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_BAD_PATH = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.EEXIST)
_AGAIN = "What was stored is kept, and the same command goes on from there."


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """Report our errors, a bad path, a full disk and signals. Other faults keep their traceback."""
    try:
        with _signals():
            yield
    except TdahubError as error:
        notice(f"Error: {error}")
        sys.exit(1)
    except OSError as error:
        # The second is how tempfile reports that it could write nowhere.
        if error.errno in _DISK_IS_FULL or "No usable temporary directory" in str(error):
            notice(f"Error: Cannot write to the disk: {error}. Make room. {_AGAIN}")
        elif error.errno in _BAD_PATH and (path := error.filename2 or error.filename):
            notice(
                f"Error: Cannot use {path}: {error.strerror}. Check the path and its permissions."
            )
        else:
            raise
        sys.exit(1)


@contextmanager
def _signals() -> Iterator[None]:
    received: list[int] = []

    def report() -> int:
        notice(f"Interrupted. {_AGAIN}")
        return 128 + received[0]

    deadline = threading.Timer(_SECONDS_TO_TIDY_UP, lambda: os._exit(report()))
    deadline.daemon = True

    def interrupt(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if len(received) == 1:
            deadline.start()
        raise KeyboardInterrupt

    earlier = {
        number: signal.signal(number, interrupt)
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) is not signal.SIG_IGN  # as a shell's background jobs have it
    }
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        # By the signal and not by the exception, which libraries turn into all sorts of others.
        if received:
            deadline.cancel()
            sys.exit(report())
