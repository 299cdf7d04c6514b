"""The ways to name a function: by its URN, its whole name, or the end of that name.

sn:cn:yrk:default:function:0@agents@shop:latest    0@agents@shop    agents@shop    shop
"""

from typing import Any
from urllib.parse import quote

from purra.core.values.errors import PurraError, invalid

FUNCTIONS_PATH = "/serverless/v1/functions"
URN_PREFIX = "sn:cn:yrk:default:function:"
_URN_PARTS = 7  # with a version
_LONGEST_LIST = 2000


def check_function(function: object) -> str:
    if not (isinstance(function, str) and function.strip(". ")):
        raise invalid("A function must be named by its name, or by the URN that deploying gives.")
    return function


def is_whole_name(function: str) -> bool:
    return function.startswith("0@") and function.count("@") == 2 and ":" not in function


def is_short_name(function: str) -> bool:
    return ":" not in function and not is_whole_name(function)


def latest_urn(name: str) -> str:
    return f"{URN_PREFIX}{name}:latest"


def version_in(function: str) -> str | None:
    parts = function.split(":")
    return parts[-1] if len(parts) == _URN_PARTS else None


def path_of(function: object) -> str:
    return "/" + quote(check_function(function), safe=":@$", errors="backslashreplace")


def choose(name: str, listed: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The latest version of the one function that a short name fits."""
    latest = [it for it in listed if it["functionVersionUrn"].endswith(":latest")]
    fitting = [it for it in latest if it["name"] == name] or [
        it for it in latest if it["name"].endswith(f"@{name}")
    ]
    if len(fitting) > 1:
        names = ", ".join(it["name"] for it in fitting)[:_LONGEST_LIST]
        raise PurraError("ambiguous_id", f"{name} fits several functions: {names}. Give one whole.")
    return fitting[0] if fitting else None
