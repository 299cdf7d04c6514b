"""The options that every HTTP gateway takes, and their checks."""

import math
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from purra.core.values import jsontext
from purra.core.values.checks import check_count, check_name
from purra.core.values.errors import invalid
from purra.core.values.model import ModelCapabilities
from purra.core.values.prices import Price
from purra.models.http.api_key import KeyFunction
from purra.models.http.client import HttpxClient

Json = dict[str, Any]

_LIMIT_FIELDS = (
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "n_predict",
    "num_predict",
)
_RESERVED_FIELDS = ("model", "messages", "tools", "stream", "n")


class Options(TypedDict, total=False):
    """The keywords of `HttpGateway`, for a subclass that adds keywords of its own."""

    base_url: str | None
    api_key: str | KeyFunction | None
    http_client: "HttpxClient | None"
    context_window: int | None
    max_generation_tokens: int | None
    tools: bool
    reports_usage: bool
    structured_output: bool
    images: bool
    files: bool
    price: Price | Literal["auto"] | None
    temperature: float | None
    reasoning_effort: str | None
    extra_headers: Mapping[str, str] | None
    extra_body: Mapping[str, object] | None
    connect_timeout_s: float
    idle_timeout_s: float


def check_capabilities(capabilities: ModelCapabilities) -> None:
    check_name("model", capabilities.model)
    for name in ("context_window", "max_generation_tokens"):
        if (size := getattr(capabilities, name)) is not None:
            check_count(name, size, least=1)
    for name in ("tools", "reports_usage", "structured_output", "images", "files"):
        if not isinstance(flag := getattr(capabilities, name), bool):
            raise invalid(f"{name} says what the model supports: True or False, not {flag!r:.80}.")


def sampling_fields(temperature: float | None, reasoning_effort: str | None) -> Json:
    """Validate the sampling options, and return those that are set as request fields."""
    settings: Json = {}
    if temperature is not None:
        if type(temperature) not in (int, float) or not 0 <= temperature < math.inf:
            raise invalid(f"temperature must be a number, 0 or more, not {temperature!r}.")
        settings["temperature"] = temperature
    if reasoning_effort is not None:
        check_name("reasoning_effort", reasoning_effort)
        settings["reasoning_effort"] = reasoning_effort
    return settings


def extra_fields(extra_body: Mapping[str, object]) -> Json:
    """Validate `extra_body`, and return a copy of it."""
    try:
        # A copy through JSON, so that no later change to the caller's mapping escapes the checks.
        extras: Json = jsontext.decode(jsontext.encode({**extra_body}))
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(f"extra_body must be a mapping of JSON data: {error}.") from None
    for name in extras:
        if name in _LIMIT_FIELDS:
            raise invalid(
                f"extra_body cannot set {name}: the Run's budget decides each call's limit. "
                "Pass max_generation_tokens instead."
            )
        if name in _RESERVED_FIELDS:
            raise invalid(f"extra_body cannot set {name}, which the gateway sets itself.")
    return extras
