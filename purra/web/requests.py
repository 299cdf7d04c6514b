"""The bodies and queries that the routes take. Their docstrings are in the OpenAPI description."""

from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct

from purra.core.values.config import IfBusy
from purra.core.values.errors import invalid
from purra.core.values.snapshot import Status
from purra.web.access import LONGEST_SESSION

Text = Annotated[str, Meta(min_length=1)]
SessionName = Annotated[str, Meta(min_length=1, max_length=LONGEST_SESSION)]


class _Body(Struct, frozen=True, forbid_unknown_fields=True):
    """A misspelt field is refused. Ignored, `"argumnets"` would approve the call as it was."""


class Submission(_Body, frozen=True):
    """`if_busy` says what to do if the session has a Run that has not ended."""

    message: Text
    session: SessionName | None = None
    if_busy: IfBusy = "refuse"


class Steering(_Body, frozen=True):
    """A message for a Run that has not ended."""

    message: Text


class Approve(_Body, frozen=True, tag_field="decision", tag="approve"):
    """Let the call run. Any `arguments` replace its own whole."""

    arguments: dict[str, Any] | None = None


class Reject(_Body, frozen=True, tag_field="decision", tag="reject"):
    """Refuse the call. The model is told the `reason`."""

    reason: str = ""


class Answer(_Body, frozen=True, tag_field="decision", tag="answer"):
    """Answer the agent's question."""

    value: Any


class Resolve(_Body, frozen=True, tag_field="decision", tag="resolve"):
    """Give a call its outside `result`, or an `error` if it failed and nothing happened."""

    result: Any = UNSET
    error: str | None = None


def given_result(result: Any, error: str | None) -> Any:
    """Refuse a resolve with neither, which would settle the call with a null result for ever."""
    if result is UNSET and error is None:
        raise invalid("Give the call's result, which may be null, or an error.")
    return None if result is UNSET else result


Decision = Approve | Reject | Answer | Resolve


class PageQuery(Struct, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=200, description="The most Runs on the page.")] = 50
    after: Annotated[str, Meta(description="The `next` of the page before.")] | None = None


class RunsQuery(PageQuery, frozen=True):
    status: Status | None = None
    session: SessionName | None = None


class EventsQuery(Struct, frozen=True):
    after: Annotated[
        int, Meta(ge=0, le=2**53, description="The id of the last event that you have.")
    ] = 0
