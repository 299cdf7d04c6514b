"""Hides the credentials that a spec, or a server's record of a function, may hold."""

import re
from typing import Any

_MASK = "***"
_SECRET_NAME = r"(?:key|token|secret|pass|cookie|auth|credential)[\w.-]{0,64}"
_SECRET_IN_TEXT = re.compile(
    rf'("[\w.-]{{0,64}}{_SECRET_NAME}"\s*:\s*")(?:[^"\\]|\\.)*'
    r'|(://[^\s"/:@]*:)(?:[^\s"\\]|\\.){1,1024}(?=@)'
    # In a URL's query, or a connection string such as `host=db password='a b'`.
    rf"""|({_SECRET_NAME}\s?=\s?)(?:'[^'"]*'|(?:[^\s"&\\]|\\.)+)""",
    re.IGNORECASE,
)


def is_secret_name(name: str) -> bool:
    return re.search(_SECRET_NAME, name, re.IGNORECASE) is not None


def mask_text(text: str) -> str:
    """Mask passwords in URLs, and what follows a JSON key or a `NAME=` that suggests a secret."""
    return _SECRET_IN_TEXT.sub(rf"\1\2\3{_MASK}", text)


def mask_record(value: Any, *, is_secret: bool = False) -> Any:
    """A copy to print. Every value of `environment` is masked, since any of them may be a key."""
    if isinstance(value, dict):
        return {
            key: mask_record(
                item, is_secret=is_secret or key == "environment" or is_secret_name(key)
            )
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [mask_record(item, is_secret=is_secret) for item in value]
    return _MASK if is_secret and value and isinstance(value, str) else value
