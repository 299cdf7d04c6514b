"""`Difference`, and cutting two texts down to where they differ."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["request", "action", "output"]

NOTHING = "(nothing)"
# The characters that are shown before a change, and in all.
_BEFORE, _SHOWN = 60, 200


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Difference:
    """One way in which the current code differs from the recorded Run, as `replay` found it.

    `kind` says whether it is in a "request" to the model, an "action", or the "output". `where`,
    `was` and `now` are for people to read, and their wording may change.
    """

    kind: Kind
    run_id: str
    where: str
    was: str
    now: str

    def __str__(self) -> str:
        return f"{self.where}: was {self.was!r}, now {self.now!r}"

    def __repr__(self) -> str:
        return f"<Difference in {self}>"


def between(kind: Kind, run_id: str, where: str, was: str, now: str) -> Difference:
    """A long text is cut to the neighbourhood of the first change."""
    start = 0
    if max(len(was), len(now)) > _SHOWN:
        start = max(0, _common_start(was, now) - _BEFORE)
    return Difference(
        kind=kind, run_id=run_id, where=where, was=_cut(was, start), now=_cut(now, start)
    )


def changed_part(was: str, now: str) -> tuple[str, str]:
    """What is left of each without their common start and end."""
    start = _common_start(was, now)
    was, now = was[start:], now[start:]
    end = _common_start(was[::-1], now[::-1])
    return was[: len(was) - end], now[: len(now) - end]


def _common_start(one: str, other: str) -> int:
    differing = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _cut(text: str, start: int) -> str:
    end = start + _SHOWN
    return "..." * (start > 0) + text[start:end] + "..." * (end < len(text))
