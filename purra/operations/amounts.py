"""Writes amounts of money in plain notation. Left to itself, a small `Decimal` prints as `5E-7`."""

import re
from decimal import Decimal
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from purra.core.journal.events import Event
from purra.core.values import jsontext, money

# Finds an amount in exponent notation. That is rare, and only then is the JSON encoded again.
_EXPONENT = re.compile(r'"[0-9.]+E[-+][0-9]+"')


def to_json(value: object) -> str:
    """One line of JSON, in which each amount is a string in plain notation."""
    line = jsontext.encode(value).decode()
    return jsontext.encode(_with_plain_amounts(value)).decode() if _EXPONENT.search(line) else line


def event_json(event: Event) -> str:
    """`Event.to_json()`, with each amount in plain notation."""
    line = event.to_json()
    if not _EXPONENT.search(line):
        return line
    payload = replace(event.payload, **_with_plain_amounts(asdict(event.payload)))
    return replace(event, payload=payload).to_json()


def _with_plain_amounts(value: object) -> Any:
    return _spell_out(msgspec.to_builtins(value, builtin_types=(Decimal,)))


def _spell_out(data: object) -> object:
    if isinstance(data, dict):
        return {key: _spell_out(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [_spell_out(item) for item in data]
    return money.as_text(data) if isinstance(data, Decimal) else data
