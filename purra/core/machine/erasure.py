"""Takes out of a journal the text that it has copied from other Runs, when one of them is deleted.

A summary cannot be split by its sources. So a Run loses all that it has copied of its session's
history, whichever Run was deleted, and keeps what it said and did itself. No event is added or
removed, and the journal folds as before, so this is safe even while the Run is active.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, cast

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.journal.segments import Segment, pack, unpack
from purra.core.machine import views
from purra.core.machine.agent_loop.host_activities import current_task
from purra.core.machine.agent_loop.state import AgentRunState
from purra.core.machine.apply import apply
from purra.core.machine.fold import fold
from purra.core.machine.forks import Follower
from purra.core.machine.state import Tree
from purra.core.values import jsontext, prompts
from purra.core.values.messages import Message
from purra.core.values.write_list import WriteList

_ERASED = (Message("user", prompts.ERASED),)
# Most journals hold none of these, and then need not be decoded.
_SIGNS_OF_FOLLOWERS = b'"run.retried"', b'"run.forked"', b'"run.undone"'
SIGNS_OF_SOURCES = b'"run.continued"', b'"run.rewound"', b'"run.undoing"'
_SIGNS_OF_COPIES = b'"run.undoing"', b'"run.rewound"', b'"task.requested"', b'"messages":'


class Erased(NamedTuple):
    """The segments that have changed, and the Run's new transcript if that has.

    A `whole` transcript is not given. It holds other Runs' turns, so the store must empty it.
    """

    segments: list[Segment]
    transcript: bytes | None = None


def followers(run_id: str, journal: Sequence[Segment]) -> list[Follower]:
    """The retries, forks and undos that the Run has recorded."""
    return [it for it in _events(run_id, journal, _SIGNS_OF_FOLLOWERS) if isinstance(it, Follower)]


def sources(run_id: str, journal: Sequence[Segment]) -> set[str]:
    """The Runs that a retry, a fork or an undo comes from, or has copied writes from."""
    found = set[str]()
    for event in _events(run_id, journal[:1], SIGNS_OF_SOURCES):
        if isinstance(event, private.RunContinued):
            found.add(event.origin)
        elif isinstance(event, private.RunRewound):
            found |= {event.origin, event.lineage_first, event.lineage_last}
            found |= {*event.noted_undos, *(it.run_id for it in event.writes)}
        elif isinstance(event, private.RunUndoing):
            found |= {event.origin, event.target, event.lineage_first, event.lineage_last}
            found |= {*event.homes, *(it.made_by for it in event.kept if it.made_by)}
    return found


def quoted_runs(tree: Tree) -> list[str]:
    """The Runs whose writes or notes a fork or an undo has copied, and still holds."""
    quoted = [*tree.undoing.homes, tree.undoing.target] if tree.undoing else []
    if fork := tree.rewound:
        quoted += [it.run_id for it in fork.writes if it.content != prompts.RESULT_ERASED]
        quoted += fork.noted_undos
    return list(dict.fromkeys(quoted))


def without_copies(run_id: str, journal: Sequence[Segment], gone: Collection[str]) -> Erased:
    """`gone` has those of its `sources` that have been deleted."""
    if not any(_has_any(it, _SIGNS_OF_COPIES) for it in journal):
        return Erased([])
    fold(before := Tree(run_id), journal)
    # An undo needs its plan until the last of its own writes is settled.
    is_in_use = before.undoing and (before.pending or not before.root.ending)
    eraser, after, changed = _Eraser(() if is_in_use else gone), Tree(run_id), []
    for segment in journal:
        eraser.events = []
        fold(after, [segment], eraser.apply)
        batch = unpack(run_id, segment)
        data = pack(batch.at, batch.driven_s, eraser.events)
        if data != pack(batch.at, batch.driven_s, batch.events):
            changed.append(Segment(segment.first, segment.last, data))
    return Erased(changed, views.summary(after).transcript if after.undoing and changed else None)


def _events(run_id: str, journal: Sequence[Segment], signs: Sequence[bytes]) -> Iterator[Payload]:
    for segment in journal:
        if _has_any(segment, signs):
            yield from unpack(run_id, segment).events


def _has_any(segment: Segment, signs: Sequence[bytes]) -> bool:
    return any(sign in segment.data for sign in signs)


class _Eraser:
    """Erases each event, and then applies it. With no history, the state has only its own text."""

    def __init__(self, gone: Collection[str]) -> None:
        self.events: list[Payload] = []
        self._gone = gone
        # The ids of an undo's calls whose writes have been erased.
        self._erased_calls = set[str]()

    def apply(self, tree: Tree, event: Payload) -> None:
        self.events.append(self._apply(tree, event))

    def _apply(self, tree: Tree, event: Payload) -> Payload:
        if type(event) is private.RunInherited:
            inherited = tuple(self._apply(tree, it) for it in event.events)
            tree.seq += 1 - len(inherited)
            return private.RunInherited(inherited)
        if tree.undoing or type(event) is private.RunUndoing:
            event = self._of_undo(event)
        elif type(event) is private.RunRewound:
            event = self._of_fork(event)
        elif tree.session is not None and tree.runs:  # a child is never sent the history
            event = _of_conversation(cast(AgentRunState, tree.root), event)
        apply(tree, event)
        return event

    def _of_fork(self, copy: private.RunRewound) -> private.RunRewound:
        """A write keeps its digests, by which it is still never made again."""
        writes = tuple(
            replace(it, content=prompts.RESULT_ERASED) if it.run_id in self._gone else it
            for it in copy.writes
        )
        is_branch = copy.branched_from is not None  # its history is from another session
        history = _ERASED if copy.history and not is_branch else copy.history
        return replace(copy, history=history, writes=writes)

    def _of_undo(self, event: Payload) -> Payload:
        match event:
            case private.RunUndoing():
                homes = (home for id, home in event.homes.items() if id in self._gone)
                self._erased_calls = {id for home in homes for id in home.call_ids}
                self._erased_calls |= {
                    it.call_id for it in event.kept if {it.made_by, event.target} & {*self._gone}
                }
                return replace(
                    event, writes=self._of_writes(event.writes), kept=self._of_writes(event.kept)
                )
            case private.ChildEvent():
                return replace(event, event=self._of_undo(event.event))
            case public.ToolUncertain() if event.call_id in self._erased_calls:
                return replace(event, arguments={})
            case public.RunWaiting():
                pending = [
                    replace(it, arguments={}) if it.call_id in self._erased_calls else it
                    for it in event.pending
                ]
                return replace(event, pending=pending)
        return event

    def _of_writes(self, writes: Sequence[private.Write]) -> tuple[private.Write, ...]:
        return tuple(
            replace(it, arguments="{}", content=prompts.RESULT_ERASED)
            if it.call_id in self._erased_calls
            else it
            for it in writes
        )


def _of_conversation(run: AgentRunState, event: Payload) -> Payload:
    task = current_task(run)
    is_summary = task is not None and task.purpose == "compaction"
    match event:
        case private.ModelStarted(history=mark) if mark and mark.messages:
            return replace(event, history=replace(mark, messages=_ERASED))
        case private.TaskRequested():
            # With no key, an interrupted compaction asks again, and does not take the erased reply.
            return replace(event, key="", messages=_ERASED)
        case private.ModelCompleted() | private.Reasoning() if is_summary:
            return replace(event, text=prompts.ERASED)
        case private.ContextCompacted():
            return replace(event, messages=_own_part(run, event.messages))
    return event


def _own_part(run: AgentRunState, compacted: tuple[Message, ...]) -> tuple[Message, ...]:
    """What a compaction kept of the Run's own messages, after a list of its other writes.

    The Run or its retry may go on from these, and must not take those writes for unmade.
    """
    window = run.program.window.messages
    own = set(_identities(window))
    kept = _among(compacted, own)
    if len(kept) == len(compacted):
        return compacted
    kept = [it for it in kept if not WriteList.carried_by(it)]
    write_list = next(filter(None, map(WriteList.carried_by, window)), WriteList())
    dropped = own - set(_identities(kept))
    write_list.note(_among(window, dropped), run.agent)
    write_list.shrink((run.agent.model.context_window or run.program.window.tokens) // 10)
    system = [it for it in kept if it.role == "system"]
    return (
        *system,
        write_list.as_message(prompts.ERASED),
        *(it for it in kept if it.role != "system"),
    )


def _among(messages: Sequence[Message], identities: Collection[object]) -> list[Message]:
    pairs = zip(messages, _identities(messages), strict=True)
    return [message for message, identity in pairs if identity in identities]


def _identities(messages: Sequence[Message]) -> Iterator[tuple[bytes, str | None]]:
    """A result may have been shortened, so it is known by its call and the reply that made that.

    The call's id is not enough, since another Run's call may have had the same.
    """
    reply = b""
    for message in messages:
        if message.role != "tool":
            reply = jsontext.encode(message)
        yield reply, message.tool_call_id
