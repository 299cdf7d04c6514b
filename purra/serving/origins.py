"""Tells from a request's headers whether another site's page has sent it."""

from starlette.datastructures import Headers

from purra.core.values.hosts import is_loopback


def names_this_machine(headers: Headers) -> bool:
    """Guards against DNS rebinding, where a web page's own name resolves to 127.0.0.1."""
    host = _host(headers)
    name, _, port = host.rpartition(":")
    return is_loopback((name if port.isdigit() else host).removeprefix("[").removesuffix("]"))


def has_foreign_origin(headers: Headers) -> bool:
    """A page on another port of this machine is foreign too."""
    return any(it.lower() != f"http://{_host(headers)}" for it in headers.getlist("origin"))


def _host(headers: Headers) -> str:
    return headers.get("host", "").lower()
