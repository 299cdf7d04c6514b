"""A Recording as the bytes of an export file, which `docs/testing.md` describes.

Users keep these files with their tests, so every later release must open each version.
"""

import json
from typing import Any

import msgspec
from msgspec import Struct

from purra.core.journal.segments import Segment, one_by_one, unpack
from purra.core.machine.recording import Recording, history_marks
from purra.core.values import jsontext
from purra.core.values.errors import PurraError
from purra.core.values.messages import Message

_FORMAT, _VERSION = "purra-run", 1


class _Commit(Struct):
    """`seq` is the number of its first event. Events stay JSON data, so that no field is lost."""

    seq: int
    at: float
    driven_s: float
    events: list[Any]


class _Export(Struct):
    format: str
    version: int
    run_id: str
    last_seq: int
    histories: dict[str, list[Message]]
    commits: list[_Commit]


def encode(recording: Recording) -> bytes:
    commits = []
    for segment in recording.segments:
        at, driven_s, entries = jsontext.decode(segment.data)
        commits.append(_Commit(segment.first, at, driven_s, one_by_one(entries)))
    last_seq = recording.segments[-1].last
    export = _Export(_FORMAT, _VERSION, recording.run_id, last_seq, recording.histories, commits)
    text = json.dumps(jsontext.decode(jsontext.encode(export)), ensure_ascii=False, indent=2)
    # UTF-8 has no form for a lone surrogate, and its backslash escape is the same in JSON.
    return f"{text}\n".encode(errors="backslashreplace")


def decode(data: bytes, name: str) -> Recording:
    """`name` is the file's, for messages. Raises `invalid_export` or `run_too_new`."""
    try:
        document = jsontext.decode(data.decode("utf-8-sig"))
    except ValueError as error:
        raise unusable(name, f"it is not whole JSON in UTF-8 ({error!s:.200})") from None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise unusable(name, f'it lacks "format": "{_FORMAT}"')
    if type(version := document.get("version")) is int and version > _VERSION:
        message = f"{name} is an export of version {version}. Upgrade Purra to read it."
        raise PurraError("run_too_new", message)
    try:
        return _recording(msgspec.convert(document, _Export))
    except (ValueError, TypeError, RecursionError, PurraError) as error:
        raise damaged(name, error) from None


def unusable(name: str, cause: str) -> PurraError:
    return PurraError(
        "invalid_export",
        f"{name} is not a usable export of a Run: {cause}. Write one with `ar runs export`.",
    )


def damaged(name: str, error: Exception) -> PurraError:
    """The error for a file whose content has raised this. No store is at fault."""
    if isinstance(error, PurraError) and error.code == "run_too_new":
        return error
    cause = str(error).removesuffix(" Restore the store from a backup.")
    return unusable(name, f"it is damaged ({cause.removesuffix('.'):.400})")


def _recording(export: _Export) -> Recording:
    if export.version != _VERSION:
        raise ValueError(f"there is no version {export.version}")
    segments, last_seq = [], 0
    for commit in export.commits:
        if commit.seq != last_seq + 1 or not commit.events:
            raise ValueError(f"the commit at event {last_seq + 1} is missing")
        last_seq += len(commit.events)
        data = jsontext.encode([commit.at, commit.driven_s, commit.events])
        segments.append(Segment(commit.seq, last_seq, data))
        unpack(export.run_id, segments[-1])
    if last_seq != export.last_seq or not segments:
        raise ValueError(f"its events end at {last_seq}, and last_seq is {export.last_seq}")
    for mark in history_marks(export.run_id, segments):
        if mark and mark.digest not in export.histories:
            raise ValueError(f"the history {mark.digest!r} is missing")
    return Recording(export.run_id, segments, export.histories)
