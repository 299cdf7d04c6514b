"""Where a gateway sends its requests, and with which credentials."""

import re
from base64 import b64encode
from collections.abc import Mapping
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlsplit

from purra.core.values.checks import check_seconds
from purra.core.values.errors import invalid
from purra.core.values.secrets import redact, secrets_in

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_URL_SAFE = "/%:@!$&'()*+,;=?"
_FRAMING = ("content-length", "transfer-encoding", "accept-encoding")


class Endpoint:
    """One URL to post to. `str()` and `repr()` show it without credentials or query."""

    def __init__(
        self, base_url: str, path: str, *, connect_timeout_s: float, idle_timeout_s: float
    ) -> None:
        check_seconds("connect_timeout_s", connect_timeout_s)
        check_seconds("idle_timeout_s", idle_timeout_s)
        self.connect_timeout_s = connect_timeout_s
        self.idle_timeout_s = idle_timeout_s

        url, self.host = _split(base_url)
        self.scheme = url.scheme
        self.port = url.port or (443 if url.scheme == "https" else 80)
        authority = f"[{self.host}]" if ":" in self.host else self.host
        authority += f":{url.port}" if url.port else ""
        path = quote(url.path.rstrip("/").removesuffix(path) + path, _URL_SAFE)
        self.target = f"{path}?{quote(url.query, _URL_SAFE)}" if url.query else path
        self._shown = f"{url.scheme}://{authority}{path}"
        self._secrets = secrets_in(parse_qsl(url.query))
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
        return self._shown

    def add_headers(self, option: str, headers: Mapping[str, str]) -> None:
        """Set the headers that come from the option named `option`. Any may hold a secret."""
        if not isinstance(headers, Mapping):
            raise invalid(f"{option} must be a mapping of header names to values.")
        for name, value in headers.items():
            if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
                raise invalid(f"{option} has a name that is not a valid HTTP header name.")
            if name.lower() in _FRAMING:
                raise invalid(f"{option} cannot set {name}, which the gateway sets itself.")
            if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
                raise invalid(f"{option} must be printable ASCII text, to go in the header {name}.")
            self.headers[name.lower()] = value.strip()
        self._secrets |= secrets_in(headers.items())

    def redact(self, text: str) -> str:
        """Take our credentials out of text that a server may have echoed them in."""
        return redact(text, self._secrets)


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or re.fullmatch(r"127(\.\d+){3}", host) is not None


def within(host: str, domain: str) -> bool:
    return f".{host}".endswith(f".{domain}")


def _split(base_url: str) -> tuple[SplitResult, str]:
    try:
        url = urlsplit(base_url.strip())
        host = url.hostname or ""
        host = host if host.isascii() else host.encode("idna").decode()
        valid = url.port != 0 and base_url.strip().isprintable() and " " not in host
        if valid and host and url.scheme in ("http", "https"):
            return url, host
    except (ValueError, TypeError, AttributeError):
        pass
    # Neither the URL nor the parser's complaint is shown, since both may hold a password.
    raise invalid("base_url must be an http or https URL, such as 'http://localhost:8080/v1'.")
