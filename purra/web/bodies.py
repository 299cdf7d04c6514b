"""Reads a request's JSON body, or its query, as a type. A fault in either is a coded error."""

from contextlib import aclosing
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from purra.core.values import jsontext
from purra.core.values.errors import PurraError, invalid
from purra.core.values.limits import DEEPEST_JSON


def read_query(request: Request, kind: Any) -> Any:
    try:
        return msgspec.convert(dict(request.query_params), kind, strict=False)
    except msgspec.ValidationError as error:
        raise invalid(f"The query is wrong: {error!s:.300}.") from None


async def read_body(request: Request, kind: Any, max_bytes: int) -> Any:
    """With no `kind`, the route takes no body, and any that comes is dropped."""
    _check_is_no_form(request, has_body=kind is not None)
    data = await _read(request, max_bytes)
    if kind is None:
        return None
    try:
        return msgspec.convert(jsontext.parse(data, what="the body", max_depth=DEEPEST_JSON), kind)
    except (ValueError, msgspec.ValidationError) as error:
        raise invalid(f"The body is wrong: {error!s:.300}.") from None


def _check_is_no_form(request: Request, *, has_body: bool) -> None:
    """Guards a caller who is known by a cookie against a page of another origin.

    A browser sends such a page's POST unasked, unless its type is JSON.
    """
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    is_foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if media_type != "application/json" and (has_body or is_foreign):
        raise PurraError("unsupported_media_type", "Send Content-Type: application/json.")


async def _read(request: Request, max_bytes: int) -> bytes:
    """Starlette's own `max_body_size` would replace our coded error with plain text."""
    too_large = HTTPException(413, f"A request's body may have {max_bytes} bytes.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > max_bytes:
        raise too_large
    data = bytearray()
    try:
        async with aclosing(request.stream()) as chunks:
            async for chunk in chunks:
                data += chunk
                if len(data) > max_bytes:
                    raise too_large
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut short.") from None
    return bytes(data)
