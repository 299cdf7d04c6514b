"""Finds the records of functions in the parsed replies of the platform's meta service."""

import logging
from typing import Any

_log = logging.getLogger("purra.faas")


class Unexpected(Exception):
    """A reply has another shape. The text says what it should have been."""


def read_record(reply: object) -> dict[str, Any]:
    match reply:
        case {"function": dict(found)} | {"result": dict(found)} if found.get("functionVersionUrn"):
            return found
    raise Unexpected("a function with a URN")


def read_page(reply: object) -> tuple[list[dict[str, Any]], int]:
    """The functions on one page, and the number on all pages."""
    match reply:
        case {"result": {"functions": list(page), "total": int(total)}} if all(
            map(_is_named, page)
        ):
            return page, total
        case {"result": {"functions": None, "total": int(total)}}:
            # The platform sends [] if it has none, and hides a failure of its store behind this.
            _log.warning("The server sent no list. If it has functions, it could not read them.")
            return [], total
    raise Unexpected("a list of functions")


def read_deletion(reply: object) -> None:
    if not isinstance(reply, dict):
        raise Unexpected("the JSON object that confirms a deletion")


def _is_named(record: object) -> bool:
    match record:
        case {"name": str(), "functionVersionUrn": str()}:
            return True
    return False
