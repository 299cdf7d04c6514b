"""Pairs the actions of the recorded Run with those of the rerun, and keeps the differences."""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import count

from purra.core.machine.recording import Recording
from purra.core.machine.state import RunState
from purra.core.values import prompts
from purra.core.values.errors import PurraError
from purra.testing.playback import requests
from purra.testing.playback.actions import Action, Sent, place_in
from purra.testing.playback.differences import NOTHING, Difference, between
from purra.testing.playback.requests import Change, CommonStart

# By subject, the actions that have no partner yet, each with its place in time.
_Unpaired = dict[str, deque[tuple[int, Action]]]


class Diverged(PurraError):
    """The rerun has left the recorded path, so the recording has nothing more for it."""

    def __init__(self, difference: Difference) -> None:
        super().__init__("diverged", str(difference))
        self.difference = difference


def diverged(run: RunState, place: str, was: str, now: str) -> Diverged:
    return Diverged(between("action", run.id, place_in(run, place), was, now))


def not_replayable(run_id: str, cause: str) -> PurraError:
    return PurraError("not_replayable", f"Run {run_id} cannot be replayed: {cause}.")


class Comparison:
    def __init__(self, recording: Recording) -> None:
        self.differences: list[Difference] = []
        self._run_id, self._clock = recording.run_id, count()
        self._was: _Unpaired = {}
        self._now: _Unpaired = {}
        self._reported: set[object] = set()
        self._common_starts = defaultdict[str, CommonStart](CommonStart)
        # If so, its requests cannot be made again at their recorded size.
        self._has_lost_text = _has_lost_text(recording)

    @property
    def is_behind(self) -> bool:
        """Whether the recorded Run has done something that the rerun has not."""
        return bool(self._was)

    def add_recorded(self, action: Action) -> None:
        if partner := self._pair(action, self._was, self._now):
            self._compare_requests(action, partner)

    def add_rerun(self, action: Action) -> None:
        if partner := self._pair(action, self._now, self._was):
            self._compare_requests(partner, action)

    def first_unpaired(self, subject: str) -> tuple[Action | None, Action | None]:
        """The recorded action, and the rerun's."""
        was, now = self._was.get(subject), self._now.get(subject)
        return was[0][1] if was else None, now[0][1] if now else None

    def check_has_caught_up(self) -> None:
        """Raise `Diverged` unless the rerun has done all that was recorded. It may be ahead."""
        for was in _in_order(self._was):
            instead = [it for it in _in_order(self._now) if it.run.id == was.run.id]
            # A stop gives each open call a result, and so explains more than that does.
            closest = (it for it in instead if it.subject == was.subject or it.is_stop)
            raise self.mismatch(was, next(closest, next(iter(instead), None)))

    def check_is_not_ahead(self) -> None:
        for now in _in_order(self._now):
            raise self.mismatch(None, now)

    def mismatch(self, was: Action | None, now: Action | None) -> PurraError:
        first = was or now
        assert first is not None
        words = [it.words if it else NOTHING for it in (was, now)]
        is_of_a_request = any(it and it.sent for it in (was, now))
        if self._has_lost_text and (is_of_a_request or prompts.RESULT_ERASED in words[1]):
            return self._lost_text()
        if now and now.subject not in (first.subject, now.run.id):
            words[1] = f"{now.where} {now.words}"
        kind = first.kind if was and now and was.kind == now.kind else "action"
        return Diverged(between(kind, first.run.id, first.where, *words))

    def _pair(self, action: Action, own: _Unpaired, other: _Unpaired) -> Action | None:
        partners = other.get(action.subject)
        if action.subject in own or not (partners and partners[0][1].is_same(action)):
            own.setdefault(action.subject, deque()).append((next(self._clock), action))
            return None
        _, partner = partners.popleft()
        if not partners:
            del other[action.subject]
        return partner

    def _compare_requests(self, was: Action, now: Action) -> None:
        if was.sent is None or now.sent is None:
            return
        changes = list(_changes(was.sent, now.sent, self._common_starts[was.run.id]))
        name, has_copies = was.run.agent.name, was.sent.has_copies or now.sent.has_copies
        has_same_settings = was.sent.limit_settings == now.sent.limit_settings
        for change in changes:
            # The limit moves with the size of the text, which may have been edited or erased.
            if change.about == "limit" and (self.differences or has_same_settings):
                continue
            if change.about == "conversation" and self._has_lost_text and has_copies:
                raise self._lost_text()
            # A tool's result that differs is reported at its call, which is the first place.
            if change.about == "conversation" and self._was.keys() & self._now.keys():
                break
            if (name, change.identity) not in self._reported:
                where = f"{was.where}, {change.place}"
                self.differences.append(
                    between("request", was.run.id, where, change.was, change.now)
                )
        self._reported.update((name, it.identity) for it in changes)

    def _lost_text(self) -> PurraError:
        cause = "text that it had from earlier Runs has since been erased or changed"
        return not_replayable(self._run_id, cause)


def _changes(was: Sent, now: Sent, common: CommonStart) -> Iterator[Change]:
    if was.model != now.model:
        yield Change("setting", "model", was.model, now.model, ("model", was.model, now.model))
    if was.request.messages[0].content != prompts.NOT_RECORDED:
        yield from requests.changes(was.request, now.request, common)
    elif was.task_key != now.task_key:
        old, new = "one that is not in the journal", "another"
        yield Change("conversation", "prompt", old, new, ("prompt", was.request.purpose))


def _in_order(unpaired: _Unpaired) -> list[Action]:
    heads = sorted((it[0] for it in unpaired.values()), key=lambda it: it[0])
    return [action for _, action in heads]


def _has_lost_text(recording: Recording) -> bool:
    messages = (it for history in recording.histories.values() for it in history)
    marks = prompts.ERASED.encode(), prompts.RESULT_ERASED.encode()
    return (
        len(recording.histories) > 1
        or any(prompts.ERASED in it.text for it in messages)
        or any(mark in it.data for it in recording.segments for mark in marks)
    )
