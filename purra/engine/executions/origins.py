"""Where in a workflow's function a request comes from, by which a retry tells equal ones apart."""

import inspect
import linecache
from functools import lru_cache
from traceback import walk_stack
from types import CodeType
from typing import NamedTuple
from zlib import crc32

from purra.core.journal.workflow_events import Branch

# contextlib resumes a generator from one line after an exception, and from another without.
_SKIPPED_PACKAGES = "purra.", "asyncio.", "contextlib."


class Origin(NamedTuple):
    """That of a request or a task. `branch` and `site` are as in `StepRequest`."""

    branch: Branch = ()
    site: int = 0
    # The exception that was being handled there.
    handling: BaseException | None = None

    def extended(self, outermost: CodeType) -> "Origin":
        """For the running code, in the task that has this origin. `outermost` runs that task."""
        site = self.site
        for frame, line in walk_stack(inspect.currentframe()):
            if frame.f_code is outermost:
                break
            if not f"{frame.f_globals.get('__name__')}.".startswith(_SKIPPED_PACKAGES):
                site = crc32(_describe_line(frame.f_code, line), site)
        return self._replace(site=site)

    def of_task(self, number: int) -> "Origin":
        """For the task with this number among those that the same task has made."""
        return self._replace(branch=(*self.branch, number))


@lru_cache(maxsize=4096)
def _describe_line(code: CodeType, line: int) -> bytes:
    """By its text, so that it stays the same when other lines are corrected.

    A count of the equal lines below it in its function tells it from those. With no source, all
    lines are equal.
    """
    last = max(it or line for _, _, it in code.co_lines())
    text, *below = (linecache.getline(code.co_filename, n).strip() for n in range(line, last + 1))
    return f"{text} {below.count(text)}".encode(errors="replace")
