"""Stop some work before each of its renames in turn, as a kill might."""

import os
import shutil
from itertools import count

import pytest


class Stopped(BaseException):
    pass


def each_stop(folder, work):
    """Yield after each attempt at `work`, which starts from what `folder` holds now."""
    start = shutil.copytree(folder, f"{folder}.start")
    for allowed in count():
        renames = count()

        def stopping(rename, allowed=allowed, renames=renames):
            def call(source, target):
                if str(target).startswith(str(folder)) and next(renames) >= allowed:
                    raise Stopped
                rename(source, target)

            return call

        shutil.rmtree(folder)
        shutil.copytree(start, folder)
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(os, "replace", stopping(os.replace))
                patch.setattr(os, "rename", stopping(os.rename))
                work()
            return
        except Stopped:
            yield
