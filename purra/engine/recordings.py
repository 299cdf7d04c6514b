"""Loads a Run's journal, with its session's history as that was when the model was sent it.

The history is joined from the transcripts of earlier Runs, which can change afterwards: a write is
reconciled after its Run has ended, or a Run is deleted. The digest in the journal tells if one has.
"""

from collections.abc import Sequence
from itertools import islice, product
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
# Each earlier Run that was reconciled after its end doubles the number of possible histories.
_MOST_TRIES = 256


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
        for mark in history_marks(run_id, journal):
            histories[mark.digest if mark else ""] = await _as_sent(repository, start, mark)
    return Recording(run_id, journal, histories)


async def _as_sent(
    repository: RunRepository, tree: Tree, mark: HistoryMark | None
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
    return await _from_journals(repository, tree, mark)


async def _from_journals(repository: RunRepository, tree: Tree, mark: HistoryMark) -> list[Message]:
    """Try each form that the earlier transcripts have had. If none matches, some were erased."""
    if not mark.transcripts:
        return []
    infos = await sessions.holders(
        repository, tree.session or "", limit=mark.transcripts, after=tree.id
    )
    earlier = [forms for it in infos if (forms := await _transcripts(repository, it.run_id))]
    # The times give only a guess, since machines' clocks differ.
    guess = [next((it for it in its[::-1] if it.at <= mark.read_at), its[0]) for its in earlier]
    for transcripts in guess, *islice(product(*earlier), _MOST_TRIES):
        if _matches(messages := join(_since_last_whole(transcripts)), mark):
            return messages
    left = _since_last_whole(guess)
    if left and any(prompts.ERASED in it.text for it in left[0]):
        return join(left)
    # If none is missing from the count, an older Run has moved up into the deleted one's place.
    return [_ERASED, *join(left[1:] if len(left) == mark.transcripts else left)]


def _matches(messages: list[Message], mark: HistoryMark) -> bool:
    return History(messages, transcripts=mark.transcripts).digest == mark.digest


def _since_last_whole(latest_first: Sequence[_Transcript]) -> list[list[Message]]:
    found = []
    for transcript in latest_first:
        found.append(transcript.messages)
        if transcript.whole:
            break
    return found[::-1]


async def _transcripts(repository: RunRepository, run_id: str) -> list[_Transcript]:
    """Each form that later Runs may have been sent, in order. None, if it has just been deleted."""
    try:
        journal = await journals.read_all(repository, run_id)
    except PurraError as error:
        if error.code != "unknown_run":
            raise
        return []
    tree, forms = Tree(run_id, _rebuilt_history(run_id, journal)), list[_Transcript]()
    for segment in journal:
        fold(tree, [segment])
        if tree.root.ending:
            messages, whole = tree.root.program.transcript(tree)
            if not forms or messages != forms[-1].messages:
                forms.append(_Transcript(tree.now, messages, whole))
    return forms[-1:] if tree.retried_by else forms


def _rebuilt_history(run_id: str, journal: list[Segment]) -> History:
    """Only a history that was rebuilt is part of the Run's own transcript."""
    mark = history_marks(run_id, journal)[-1]
    if mark is None or mark.messages is None:
        return History()
    return History(list(mark.messages), rebuilt=True, replace_copy=True)
