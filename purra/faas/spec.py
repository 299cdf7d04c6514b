"""Reads a function's spec, and prepares it for deployment."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

from purra.core.values.checks import check_count
from purra.core.values.errors import PurraError, invalid
from purra.core.values.limits import MIB
from purra.operations.text_input import decode_text

# The key under which `ar serve` returns its warnings. The platform has no such key.
WARNINGS_KEY = "purraWarnings"

_REQUIRED = ("name", "runtime", "timeout", "cpu", "memory")
# The platform registers a function without these, and then cannot run it.
_NEEDED_TO_RUN = ("kind", "handler", "storageType", "codePath")


def read_spec(source: str, *, max_bytes: int = MIB) -> dict[str, Any]:
    """Read a function's spec for `FaasClient.deploy`, from JSON text or the path of a JSON file.

    Raises `invalid_argument` unless it is a JSON object, and `limit_exceeded` if it is larger than
    `max_bytes`.
    """
    check_count("max_bytes", max_bytes, least=1)
    if source.lstrip().startswith(("{", "[")) and not os.path.exists(source):
        what, data = "The inline spec", os.fsencode(source)
    else:
        what, data = f"The spec in {source}", _read(source, max_bytes + 1)
    _check_size(data, what, max_bytes)
    return _parse(data, what)


def read_piped_spec(data: bytes, max_bytes: int) -> dict[str, Any]:
    """Parse a spec that came from stdin, which must be UTF-8 like all piped text."""
    _check_size(data, "The piped spec", max_bytes)
    return _parse(decode_text(data, "The piped spec"), "The piped spec")


def _check_size(data: bytes, what: str, max_bytes: int) -> None:
    if len(data) > max_bytes:
        raise PurraError(
            "limit_exceeded",
            f"{what} is past the limit max_spec_bytes ({max_bytes}). "
            "A spec names its code by path, and does not hold it. Send less, or raise the limit.",
        )


def _parse(data: bytes | str, what: str) -> dict[str, Any]:
    try:
        # Given bytes, json detects UTF-8, UTF-16 and UTF-32, and skips a byte order mark.
        spec = json.loads(
            data, object_pairs_hook=_reject_duplicate_keys, parse_constant=_reject_constant
        )
    except UnicodeError:
        raise invalid(f"{what} is not Unicode text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise invalid(f"{what} is not valid JSON: {error}.") from None
    if not isinstance(spec, dict):
        raise invalid(f'{what} must be a JSON object, such as {{"name": ...}}.')
    return spec


def with_session_context(spec: Mapping[str, object]) -> dict[str, object]:
    """Copy `spec`, with `enableSessionCtx` turned on unless the spec sets it."""
    if not isinstance(spec, Mapping):
        raise invalid("spec must be a mapping, such as the result of read_spec().")
    # The platform's keys are case-insensitive, so adding ours could override the user's.
    stated = any(str(key).lower() == "enablesessionctx" for key in spec)
    return {**spec} if stated else {**spec, "enableSessionCtx": True}


def advice_on_missing(spec: Mapping[str, object]) -> str:
    """Text to append to an error message, naming the fields that `spec` lacks."""
    advice = ""
    for fields, role in (_REQUIRED, "required fields"), (_NEEDED_TO_RUN, "fields needed to run"):
        if missing := [field for field in fields if not spec.get(field)]:
            advice += f" The spec lacks {role}: {', '.join(missing)}."
    return advice


def _read(path: str, size: int) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(size)
    except (OSError, ValueError) as error:
        # Show only the start, as this may be a badly quoted inline spec that contains API keys.
        shown = f"{path.partition('{')[0]}{{..." if "{" in path else path
        reason = getattr(error, "strerror", error)
        raise invalid(
            f"The spec {shown!r} is neither a JSON object nor a readable file: {reason}."
        ) from None


def _reject_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not a JSON number")


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is given twice")
    return found
