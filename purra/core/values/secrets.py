"""Finds credentials in settings, and redacts them from text that a server may have echoed."""

import json
import re
from collections.abc import Iterable
from urllib.parse import quote

_SECRET_NAME = re.compile("auth|key|token|secret|pass", re.IGNORECASE)
_LONG_SECRET = 8
_NOT_IN_A_WORD = r"(?:(?<!\w)|(?!\w))"


def secrets_in(settings: Iterable[tuple[str, str]]) -> set[str]:
    """The values that may be credentials, among headers, query fields or environment variables."""
    return {
        re.sub(r"(?i)^(bearer|basic) +", "", value.strip())
        for name, value in settings
        if len(value) >= _LONG_SECRET or _SECRET_NAME.search(name)
    }


def redact(text: str, secrets: Iterable[str]) -> str:
    """Replace each secret, as written or as it would be escaped in a URL or in JSON."""
    spellings: set[str] = set()
    for secret in filter(None, secrets):
        escaped = json.dumps(secret)[1:-1]
        in_url = quote(secret, safe="", errors="replace")
        spellings |= {secret, in_url, escaped, escaped.replace("/", "\\/")}
    for secret in sorted(spellings, key=len, reverse=True):
        # A placeholder key such as "x" must not match inside other words.
        edge = "" if len(secret) >= _LONG_SECRET else _NOT_IN_A_WORD
        text = re.sub(edge + re.escape(secret) + edge, "***", text)
    return text
