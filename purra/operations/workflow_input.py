"""Reads a Workflow's input from JSON that a person has typed or piped, and explains mistakes."""

import json
import shlex
from typing import TYPE_CHECKING, Any

from purra.core.values import jsontext
from purra.core.values.errors import PurraError, invalid
from purra.core.values.limits import exceeded

if TYPE_CHECKING:
    from purra.workflow import Workflow

_CURLY_QUOTES = frozenset("\u2018\u2019\u201c\u201d\u201e")
# The longest text to repeat in an example, and the most characters to show of a schema.
_LONGEST_EXAMPLE, _LONGEST_SCHEMA = 60, 400


def decode_input(data: bytes, most: int) -> str:
    """What was piped in. Being JSON, it may be UTF-16, which is what Windows PowerShell writes."""
    if len(data) > most:
        raise exceeded("The size of the input", "input_bytes", most)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise invalid(f"The input is not UTF-8: {error.reason} at byte {error.start}.") from None


def load_input(workflow: "Workflow[Any, Any]", text: str) -> object:
    """Raises `invalid_argument`, with the cause and what to write instead."""
    text = text.removeprefix("\ufeff").rstrip()
    if not text:
        raise invalid(
            f"The workflow {workflow.name!r} needs its input, as JSON: give it after the target, "
            f"or pipe it in. {_what_it_takes(workflow)}"
        )
    try:
        data = jsontext.decode(text)
    except jsontext.TooDeep:
        return workflow._load_input(text)  # which names the limit
    except ValueError as error:
        problem = f"The input of the workflow {workflow.name!r} is not valid JSON: {error}."
        raise invalid(f"{problem} {_how_to_fix(workflow, text.lstrip(), error)}") from None
    try:
        return workflow._load_input(text)
    except PurraError as error:
        if error.code != "invalid_argument":
            raise
        is_bare_word = not isinstance(data, str | list | dict)  # such as an id of only digits
        how_to_quote = is_bare_word and _as_a_string(workflow, text.lstrip())
        raise invalid(f"{error.message} {how_to_quote or _what_it_takes(workflow)}") from None


def _how_to_fix(workflow: "Workflow[Any, Any]", text: str, error: ValueError) -> str:
    at = ""
    if isinstance(error, json.JSONDecodeError):
        at = error.doc[error.pos : error.pos + 1]
    if at in _CURLY_QUOTES:
        return 'JSON takes straight double quotes ("), not curly ones.'
    if at == "'":
        return 'JSON takes double quotes ("), not single ones.'
    if text[0] not in '{["':
        return _as_a_string(workflow, text) or _what_it_takes(workflow)
    if at and at in '{["' and str(error).startswith("Extra data"):
        return "A Run takes one value, and this is several."
    if '"' not in text and at.isalpha():
        return "If the shell has taken its double quotes, put single quotes around all of it."
    return _what_it_takes(workflow)


def _as_a_string(workflow: "Workflow[Any, Any]", text: str) -> str | None:
    """How to quote the text, unless the workflow would not take that either."""
    try:
        workflow._load_input(json.dumps(text))
    except PurraError:
        return None
    is_plain = len(text) <= _LONGEST_EXAMPLE and text.isprintable()
    example = json.dumps(text if is_plain else "text", ensure_ascii=False)
    return f"A plain string needs double quotes, which the shell must keep: {shlex.quote(example)}"


def _what_it_takes(workflow: "Workflow[Any, Any]") -> str:
    if not (schema := workflow._input.schema):
        return "It takes any JSON value."
    text = json.dumps(schema, ensure_ascii=False)
    return f"Its schema: {text[:_LONGEST_SCHEMA]}{'...' if len(text) > _LONGEST_SCHEMA else ''}"
