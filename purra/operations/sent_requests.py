"""Reads what a Run's model was sent, and finds what each request repeats of the earlier ones."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

from purra.core.machine.recording import SentRequest, requests_of
from purra.core.values.errors import invalid
from purra.core.values.messages import Message, parts_of
from purra.engine import recordings
from purra.run import Run


@dataclass(frozen=True)
class Requests:
    """A Run's own requests, and how many each of its descendants has, by its id."""

    own: list[SentRequest]
    children: dict[str, int]

    def numbered(self, number: int | None) -> list[tuple[int, SentRequest]]:
        """All of them, counted from 1, or only that one."""
        if number is None:
            return list(enumerate(self.own, 1))
        if not 1 <= number <= len(self.own):
            raise invalid(f"There is no request {number}: the Run has {len(self.own)} of its own.")
        return [(number, self.own[number - 1])]


@dataclass
class Repeat:
    """`count` messages that the request with this number had, from its message `first` on."""

    request: int
    first: int
    count: int = 1


async def read_requests(run: Run[Any]) -> Requests:
    recording = await recordings.load(run._root.repository, run._root.id)
    sent = requests_of(recording)
    below = [it.run_id for it in sent if it.run_id != run.id]
    if below and run.id != run._root.id:
        tree = await run._root.load()
        below = [run_id for run_id in below if tree.is_within(run_id, run.id)]
    return Requests([it for it in sent if it.run_id == run.id], dict(Counter(below)))


def as_data(number: int, sent: SentRequest) -> dict[str, Any]:
    """The whole request, with where and when it was sent, for JSON."""
    request = sent.request
    data = {field.name: getattr(request, field.name) for field in fields(request)}
    heading = {"number": number, "run_id": sent.run_id, "at": sent.at, "model": sent.model}
    return heading | data | {"messages": list(request.messages)}


def abridge(
    requests: Iterable[tuple[int, SentRequest]],
) -> Iterator[tuple[int, SentRequest, list[Message | Repeat]]]:
    """Each request with its messages, of which those that were sent before are only pointed to."""
    places: dict[Hashable, tuple[int, int]] = {}  # the last request that had each, and where
    for number, sent in requests:
        parts: list[Message | Repeat] = []
        for position, (key, message) in enumerate(_keyed(sent.request.messages), 1):
            place, places[key] = places.get(key), (number, position)
            last = parts[-1] if parts else None
            if place is None:
                parts.append(message)
            elif isinstance(last, Repeat) and (last.request, last.first + last.count) == place:
                last.count += 1
            else:
                parts.append(Repeat(*place))
        yield number, sent, parts


def _keyed(messages: Sequence[Message]) -> Iterator[tuple[Hashable, Message]]:
    """Equal messages of one request are told apart, so that a second "yes" counts as new."""
    counts = Counter[Hashable]()
    for it in messages:
        key = it.role, tuple(parts_of(it.content)), *it.tool_calls, it.tool_call_id, it.is_error
        counts[key] += 1
        yield (key, counts[key]), it
