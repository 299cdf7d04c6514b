"""Reads a call's arguments back after an edit."""

import json
from decimal import Decimal
from typing import Any

from purra.core.values.errors import invalid
from purra.inspector.acting.forms import Corrected
from purra.operations.deciding import read_arguments
from purra.operations.invisible import escape_invisible


def read_edited(text: str) -> dict[str, Any]:
    """Refuses text from which the tool would get something other than what it seems to say."""
    if (visible := escape_invisible(text)) != text:
        message = "That has invisible characters, which are now shown. Check it, and approve again."
        raise Corrected(message, visible)
    arguments = read_arguments("The text", text)
    json.loads(text, parse_float=_check_is_exact, object_pairs_hook=_check_names_differ)
    return arguments


def _check_is_exact(number: str) -> None:
    nearest = repr(float(number))
    try:
        is_exact = Decimal(number) == Decimal(nearest)
    except ArithmeticError:  # an exponent of many digits
        is_exact = False
    if not is_exact:
        raise invalid(
            f"The number {number:.60} would become {nearest}. Give fewer digits, or if the tool "
            "takes a decimal, put it in quotes."
        )


def _check_names_differ(pairs: list[tuple[str, object]]) -> None:
    seen = set[str]()
    for name, _ in pairs:
        if name in seen:
            raise invalid(f"The name {name!r:.60} is given twice. Take one out.")
        seen.add(name)
