"""A function's spec: reading one, and what the platform needs in it."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

from purra.core.values.checks import check_count
from purra.core.values.errors import PurraError, invalid
from purra.core.values.limits import MIB

# Where `ar serve` adds its warnings to a deployed function. The platform has no such key.
WARNINGS_KEY = "purraWarnings"

_VALIDATED = ("name", "runtime", "timeout", "cpu", "memory")
# The platform registers a function without these, and then cannot run it.
_NEEDED_TO_RUN = ("kind", "handler", "storageType", "codePath")


def read_spec(source: str, *, max_bytes: int = MIB) -> dict[str, Any]:
    """The spec in `source`, which is JSON text or the path of a JSON file."""
    check_count("max_bytes", max_bytes, least=1)
    if source.lstrip().startswith(("{", "[")) and not os.path.exists(source):
        what, data = "The inline spec", os.fsencode(source)
    else:
        what, data = f"The spec in {source}", _read(source, max_bytes + 1)
    if len(data) > max_bytes:
        raise PurraError(
            "limit_exceeded",
            f"{what} is past the limit max_spec_bytes ({max_bytes}). "
            "A spec names its code by path, and does not hold it. Send less, or raise the limit.",
        )
    try:
        # Given bytes, json tells UTF-8, -16 and -32 apart, and skips a byte order mark.
        spec = json.loads(data, object_pairs_hook=_object, parse_constant=_refuse)
    except UnicodeError:
        raise invalid(f"{what} is not Unicode text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise invalid(f"{what} is not valid JSON: {error}.") from None
    if not isinstance(spec, dict):
        raise invalid(f'{what} must be a JSON object, such as {{"name": ...}}.')
    return spec


def with_session_context(spec: Mapping[str, object]) -> dict[str, object]:
    if not isinstance(spec, Mapping):
        raise invalid("spec must be a mapping, such as the result of read_spec().")
    # The platform matches keys in any case, so a second spelling would overrule the user's.
    stated = any(str(key).lower() == "enablesessionctx" for key in spec)
    return {**spec} if stated else {**spec, "enableSessionCtx": True}


def advice_on_missing(spec: Mapping[str, object]) -> str:
    """Sentences on the fields that `spec` lacks, each led by a space."""
    advice = ""
    for fields, role in (_VALIDATED, "required fields"), (_NEEDED_TO_RUN, "fields needed to run"):
        if missing := [field for field in fields if not spec.get(field)]:
            advice += f" The spec lacks {role}: {', '.join(missing)}."
    return advice


def _read(path: str, size: int) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(size)
    except (OSError, ValueError) as error:
        # Only its start, as this may be a misquoted inline spec with keys in it.
        shown = f"{path.partition('{')[0]}{{..." if "{" in path else path
        reason = getattr(error, "strerror", error)
        raise invalid(
            f"The spec {shown!r} is neither a JSON object nor a readable file: {reason}."
        ) from None


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a JSON number")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is given twice")
    return found
