"""Where in a workflow's function a request comes from, by which a retry tells equal ones apart."""

import inspect
import linecache
import sys
from functools import lru_cache
from traceback import walk_stack
from types import CodeType
from typing import NamedTuple
from zlib import crc32


class Origin(NamedTuple):
    """That of a request or a task. Each field is as in `StepRequest`."""

    branch: int = 0
    site: int = 0
    is_cleanup: bool = False

    def extended(self, outermost: CodeType) -> "Origin":
        """For the running code, in the task that has this origin. `outermost` runs that task."""
        site = self.site
        for frame, line in walk_stack(inspect.currentframe()):
            if frame.f_code is outermost:
                break
            if not frame.f_globals.get("__name__", "").startswith(("purra.", "asyncio.")):
                site = crc32(_describe_line(frame.f_code, line), site)
        return Origin(self.branch, site, self.is_cleanup or sys.exception() is not None)

    def of_task(self, number: int) -> "Origin":
        """For the task with this number among those that the same task has made."""
        return self._replace(branch=crc32(f"{self.branch}.{number}".encode()))


@lru_cache(maxsize=4096)
def _describe_line(code: CodeType, line: int) -> bytes:
    """By its text, so that it stays the same when other lines are corrected.

    A count of the equal lines below it in its function tells it from those. With no source, all
    lines are equal.
    """
    last = max(it or line for _, _, it in code.co_lines())
    text, *below = (linecache.getline(code.co_filename, n).strip() for n in range(line, last + 1))
    return f"{text} {below.count(text)}".encode(errors="replace")
