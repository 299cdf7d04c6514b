"""The page for a request that cannot be served, or the refusal of a form."""

from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from purra.core.values.errors import PurraError
from purra.inspector.acting.forms import refusal
from purra.inspector.rendering import render

# Any other code means that the request does not fit the state of the Run or the store.
_BY_CODE = {
    "invalid_argument": (400, "That is not valid"),
    "input_refused": (400, "That is refused"),
    "limit_exceeded": (400, "That is past a limit"),
    "ambiguous_id": (400, "More than one Run matches"),
    "unknown_run": (404, "No such Run"),
    "unknown_call": (404, "No such call"),
    "store_damaged": (409, "The stored data is damaged"),
    "run_too_new": (409, "This Run needs a newer Purra"),
    "internal_error": (500, "Something went wrong"),
    "storage_failed": (503, "The store does not answer"),
}


def _page(
    request: Request, status_code: int, title: str, message: str, code: str | None = None
) -> Response:
    return render(
        request, "error.html", status_code=status_code, title=title, message=message, code=code
    )


async def _coded(request: Request, error: PurraError) -> Response:
    status_code, title = _BY_CODE.get(error.code, (409, "That cannot be done"))
    if request.method == "POST":
        return refusal(status_code, error.message, error.code)
    page = _page(request, status_code, title, error.message, error.code)
    if error.code == "storage_failed":
        page.headers["refresh"] = "5"  # the browser tries again after that many seconds
    return page


async def _refused(request: Request, error: HTTPException) -> Response:
    title = HTTPStatus(error.status_code).phrase.capitalize()
    usual = "There is no page at this address." if error.status_code == 404 else error.detail
    page = _page(request, error.status_code, title, usual)
    page.headers.update(error.headers or {})
    return page


HANDLERS: dict[Any, Any] = {PurraError: _coded, HTTPException: _refused}
