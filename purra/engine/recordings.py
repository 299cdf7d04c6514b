"""Loads a Run's journal, with its session's history as that was when the model was sent it.

The history is joined from the transcripts of earlier Runs, which can change afterwards: a write is
reconciled after its Run has ended, or a Run is deleted. The digest in the journal tells if one has.
"""

from typing import NamedTuple

from purra.core.journal import segments
from purra.core.journal.private_events import HistoryMark
from purra.core.journal.segments import Segment
from purra.core.machine.agent_loop.sessions import join
from purra.core.machine.fold import fold
from purra.core.machine.recording import Recording, history_marks
from purra.core.machine.state import History, Tree
from purra.core.values import prompts
from purra.core.values.errors import PurraError
from purra.core.values.messages import Message
from purra.engine import history, journals, sessions
from purra.repositories.protocol import RunRepository

_ERASED = Message("user", prompts.ERASED)


class _Transcript(NamedTuple):
    """What an earlier Run gave its session, from this Unix time on."""

    at: float
    messages: list[Message]
    whole: bool


async def load(repository: RunRepository, run_id: str) -> Recording:
    journal = await journals.read_all(repository, run_id)
    fold(start := Tree(run_id), journal[:1])
    histories = {}
    if start.session is not None or start.rewound:
        for mark, at in list(history_marks(run_id, journal)) or [(None, 0.0)]:
            histories[mark.digest if mark else ""] = await _as_sent(repository, start, mark, at)
    return Recording(run_id, journal, histories)


async def _as_sent(
    repository: RunRepository, tree: Tree, mark: HistoryMark | None, at: float
) -> list[Message]:
    if mark and mark.messages is not None:
        return list(mark.messages)
    if tree.rewound:
        # Its copy is erased by any deletion before it, even of a Run that the copy did not hold.
        rebuilt = await history.without_deleted(repository, tree)
        is_same = mark and rebuilt and rebuilt.digest == mark.digest
        return rebuilt.messages if rebuilt and is_same else list(tree.rewound.history)
    stored = await repository.history(tree.id)
    is_withheld = stored[:1] == [b""]
    messages = join(segments.read_transcripts(tree.id, stored[is_withheld:]))
    if mark is None:
        return [_ERASED, *messages] if is_withheld else messages
    if _matches(messages, mark):
        return messages
    return await _from_journals(repository, tree, mark, at)


async def _from_journals(
    repository: RunRepository, tree: Tree, mark: HistoryMark, at: float
) -> list[Message]:
    """Try the history as it stood after each change. If none matches, part of it was erased."""
    if not mark.transcripts:
        return []
    infos = await sessions.holders(
        repository, tree.session or "", limit=mark.transcripts, after=tree.id
    )
    earlier = [await _transcripts(repository, it.run_id) for it in infos]
    # The time of the call comes first, but is not enough, since other machines' clocks differ.
    for time in at, 0, *(it.at for versions in earlier for it in versions[1:]):
        if _matches(messages := join(it.messages for it in _as_of(earlier, time)), mark):
            return messages
    left = _as_of(earlier, at)
    if left and any(prompts.ERASED in it.text for it in left[0].messages):
        return join(it.messages for it in left)
    # If none is missing from the count, an older Run has moved up into the deleted one's place.
    return [_ERASED, *join(it.messages for it in left[len(left) == mark.transcripts :])]


def _matches(messages: list[Message], mark: HistoryMark) -> bool:
    return History(messages, transcripts=mark.transcripts).digest == mark.digest


def _as_of(earlier: list[list[_Transcript]], time: float) -> list[_Transcript]:
    """The transcripts from the last whole one on. `earlier` has the latest Run first."""
    found = []
    for first, *later in filter(None, earlier):
        found.append(next((it for it in reversed(later) if it.at <= time), first))
        if found[-1].whole:
            break
    return found[::-1]


async def _transcripts(repository: RunRepository, run_id: str) -> list[_Transcript]:
    """Each that a Run has had, in order. There are none if it has just been deleted."""
    try:
        journal = await journals.read_all(repository, run_id)
    except PurraError as error:
        if error.code != "unknown_run":
            raise
        return []
    tree, versions = Tree(run_id, _rebuilt_history(run_id, journal)), []
    for segment in journal:
        fold(tree, [segment])
        if tree.root.ending:
            versions.append(_Transcript(tree.now, *tree.root.program.transcript(tree)))
    return versions


def _rebuilt_history(run_id: str, journal: list[Segment]) -> History:
    """Only a history that was rebuilt is part of the Run's own transcript."""
    *_, (mark, _) = (None, 0.0), *history_marks(run_id, journal)
    if mark is None or mark.messages is None:
        return History()
    return History(list(mark.messages), rebuilt=True, replace_copy=True)
