"""Fills in the templates. Every value is escaped, and a name that is not defined is an error."""

import json
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from typing import Any

import jinja2
import msgspec
from starlette.requests import Request
from starlette.responses import Response

from purra.core.values import money
from purra.core.values.messages import Content, parts_of
from purra.inspector import arguments
from purra.inspector.site import run_url, site_of, url
from purra.operations import time_texts
from purra.operations.invisible import escape_invisible
from purra.operations.listing import part_text

# Sent by `static/live.js` when it asks for a page again. It lists the parts that the browser has.
_LIVE_HEADER = "purra-live"


def _amount(cost: Decimal | None) -> str:
    return "unknown" if cost is None else money.as_text(cost)


def _rounded(cost: Decimal | None) -> str:
    """To four places, so that the amounts of a column line up."""
    if cost is None:
        return "unknown"
    return "<0.0001" if 0 < cost < Decimal("0.0001") else f"{cost:,.4f}"


def _ago(at: datetime) -> str:
    """In whole minutes or more, so that a live page does not flicker."""
    seconds = -time_texts.seconds_until(at)
    for unit, size in ("d", 86400), ("h", 3600), ("min", 60):
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} ago"
    return "just now"


def _count(number: int | None) -> str:
    return "unknown" if number is None else f"{number:,}"


def _indented(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _laid_out(text: str) -> str:
    """JSON text with a line for each member, and each value as it was. Other text is unchanged."""
    try:
        return msgspec.json.format(text, indent=2)
    except (ValueError, RecursionError):
        return text


def _content(content: Content) -> str:
    return "\n".join(map(part_text, parts_of(content)))


def _clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}…"


_FILTERS: dict[str, Callable[..., object]] = {
    "clipped": _clipped,
    "content": _content,
    "laid_out": _laid_out,
    "visible": escape_invisible,
    "exact_text": arguments.as_text,
    "exact_markup": arguments.as_markup,
    "bare_markup": arguments.bare_markup,
    "has_invisible": arguments.has_invisible,
    "sleep": time_texts.sleep_text,
    "ago": _ago,
    "rounded": _rounded,
    "amount": _amount,
    "count": _count,
    "due": time_texts.due_text,
    "duration": time_texts.duration,
    "indented": _indented,
    "local_time": time_texts.local_time,
}

templates = jinja2.Environment(
    loader=jinja2.PackageLoader("purra.inspector"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.filters.update(_FILTERS)
templates.globals.update(url=url, run_url=run_url)


def compile_templates() -> None:
    """Compile each now, so that the first person to open a page does not wait for it."""
    for name in templates.list_templates():
        templates.get_template(name)


def is_update(request: Request) -> bool:
    """Whether an open page is asking for itself again, as opposed to a person opening it."""
    return _LIVE_HEADER in request.headers


def render(
    request: Request, template: str, /, *, status_code: int = 200, **values: Any
) -> Response:
    """A page. Besides `values`, its template has `request` and `site`."""
    parts_held = frozenset(request.headers.get(_LIVE_HEADER, "").split())
    text = templates.get_template(template).render(
        values, request=request, site=site_of(request), parts_held=parts_held
    )
    # Stored text may hold a lone surrogate, which UTF-8 cannot.
    body = text.encode(errors="backslashreplace")
    return Response(body, status_code, media_type="text/html")
