"""The URL, headers and timeouts of a request, and the credentials among them."""

import copy
import re
from base64 import b64encode
from collections.abc import Iterable, Mapping
from typing import Self
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlsplit

from purra.core.values.checks import check_seconds
from purra.core.values.errors import invalid
from purra.core.values.secrets import redact, secrets_in

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_URL_SAFE = "/%:@!$&'()*+,;=?"
_RESERVED_HEADERS = ("content-length", "transfer-encoding", "accept-encoding")


class Endpoint:
    """Where and how to send a request. `str()` and `repr()` omit the credentials and query."""

    def __init__(
        self, base_url: str, path: str, *, connect_timeout_s: float, idle_timeout_s: float
    ) -> None:
        check_seconds("connect_timeout_s", connect_timeout_s)
        check_seconds("idle_timeout_s", idle_timeout_s)
        self.connect_timeout_s = connect_timeout_s
        self.idle_timeout_s = idle_timeout_s

        url, self.host = _parse_url(base_url)
        self.scheme = url.scheme
        self.port = url.port or (443 if url.scheme == "https" else 80)
        authority = f"[{self.host}]" if ":" in self.host else self.host
        authority += f":{url.port}" if url.port else ""
        path = quote(url.path.rstrip("/").removesuffix(path) + path, _URL_SAFE)
        self.query = quote(url.query, _URL_SAFE)
        self._public_url = f"{url.scheme}://{authority}{path}"
        self._secrets: set[str] = set()
        self.add_query_secrets(self.query)
        self.headers = {
            "host": authority,
            "user-agent": "purra",
            "content-type": "application/json",
            "accept": "text/event-stream",
            # Compression makes proxies hold deltas back.
            "accept-encoding": "identity",
        }
        if url.username or url.password:
            user, password = unquote(url.username or ""), unquote(url.password or "")
            self._secrets |= {user, password, url.password or ""}
            token = b64encode(f"{user}:{password}".encode()).decode()
            self.add_headers("base_url", {"authorization": f"Basic {token}"})

    def __repr__(self) -> str:
        return self._public_url

    @property
    def url(self) -> str:
        """The whole URL, whose query may hold a credential."""
        return f"{self._public_url}?{self.query}" if self.query else self._public_url

    def copy(self) -> Self:
        """A copy that can take one request's own headers and secrets."""
        other = copy.copy(self)
        other.headers, other._secrets = dict(self.headers), set(self._secrets)
        return other

    def add_headers(self, option: str, headers: Mapping[str, str]) -> None:
        """Validate and set headers, which may hold secrets. Errors name the option `option`."""
        if not isinstance(headers, Mapping):
            raise invalid(f"{option} must be a mapping of header names to values.")
        for name, value in headers.items():
            if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
                raise invalid(f"{option} has a name that is not a valid HTTP header name.")
            if name.lower() in _RESERVED_HEADERS:
                raise invalid(f"{option} cannot set {name}, which the gateway sets itself.")
            if not (isinstance(value, str) and is_header_value(value)):
                raise invalid(f"{option} must be printable ASCII text, to go in the header {name}.")
            self.headers[name.lower()] = value.strip()
        self.add_secrets(headers.items())

    def add_secrets(self, fields: Iterable[tuple[str, str]]) -> None:
        """Have `redact` remove those values of headers or query fields that may be credentials."""
        self._secrets |= secrets_in(fields)

    def add_query_secrets(self, query: str) -> None:
        """The same for a query. A server may echo a value decoded, or exactly as it was sent."""
        as_sent = [field.partition("=")[::2] for field in query.split("&")]
        self.add_secrets([*parse_qsl(query), *as_sent])

    def redact(self, text: str) -> str:
        """Replace our credentials with `***`, in case the server has echoed them in `text`."""
        return redact(text, self._secrets)


def is_header_value(value: str) -> bool:
    return value.isascii() and value.strip().isprintable()


def is_in_domain(host: str, domain: str) -> bool:
    return f".{host}".endswith(f".{domain}")


def _parse_url(base_url: str) -> tuple[SplitResult, str]:
    try:
        url = urlsplit(base_url.strip())
        host = url.hostname or ""
        host = host if host.isascii() else host.encode("idna").decode()
        valid = url.port != 0 and base_url.strip().isprintable() and " " not in host
        if valid and host and url.scheme in ("http", "https"):
            return url, host
    except (ValueError, TypeError, AttributeError):
        pass
    # Neither the URL nor the parser's message is shown, since both may hold a password.
    raise invalid("base_url must be an http or https URL, such as 'http://localhost:8080/v1'.")
