"""Traces an exception of a workflow's function to the steps and the activation behind it."""

import asyncio
from collections.abc import Iterator
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from purra.core.values.errors import ToolError, causes

Request = TypeVar("Request")


class Failures(Generic[Request]):
    def __init__(self) -> None:
        self._requests: WeakKeyDictionary[ToolError, Request] = WeakKeyDictionary()
        # By id, since most exceptions allow no weak reference. Holding each keeps its id unique.
        self._first_seen: dict[int, tuple[int, BaseException]] = {}

    def add(self, error: ToolError, request: Request) -> None:
        """Record the exception by which the function is told that a step has failed."""
        self._requests[error] = request

    def note(self, error: BaseException, activation: int) -> None:
        """Record that in the activation with this index, it was being handled or ended a task."""
        if not (self._request_of(error) or isinstance(error, asyncio.CancelledError)):
            self._first_seen.setdefault(id(error), (activation, error))

    def steps_behind(self, error: BaseException) -> dict[Request, bool]:
        """The steps whose failures most directly led to this exception.

        Each has True if the exception is that failure, or was raised `from` it.
        """
        links = self._links(error)
        return {it: is_cause for link, is_cause in links if (it := self._request_of(link))}

    def all_steps_behind(self, error: BaseException) -> Iterator[Request]:
        """Also those whose failures were being handled when a later step failed."""
        for link in causes(error):
            if request := self._request_of(link):
                yield request
            for member in link.exceptions if isinstance(link, BaseExceptionGroup) else ():
                yield from self.all_steps_behind(member)

    def first_activation(self, error: BaseException) -> int | None:
        """The first activation that had this exception, or one that it was raised `from`."""
        seen = (self._first_seen.get(id(it)) for it, is_cause in self._links(error) if is_cause)
        return min((it[0] for it in seen if it), default=None)

    def _links(
        self, error: BaseException, is_cause: bool = True
    ) -> Iterator[tuple[BaseException, bool]]:
        for link in causes(error):
            yield link, is_cause
            if self._request_of(link):
                return
            if isinstance(link, BaseExceptionGroup):
                for member in link.exceptions:
                    yield from self._links(member, is_cause)
                return
            # `raise Other from None` hides the cause, but is as deliberate as naming it.
            is_cause = is_cause and link.__suppress_context__

    def _request_of(self, error: BaseException) -> Request | None:
        return self._requests.get(error) if type(error) is ToolError else None
