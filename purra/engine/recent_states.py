"""Keeps the states of a few long Runs, so that each approval need not fold the whole journal."""

from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from purra.core.machine.state import History, Tree
from purra.engine import journals
from purra.repositories.protocol import RunRepository

# A journal with fewer events is folded in less time than one call to the store takes.
LEAST_EVENTS = 64
_MOST_KEPT = 16


class _Kept(NamedTuple):
    tree: Tree
    last_commit: bytes | None
    has_history: bool


class RecentStates:
    """A cache of folded states, which are checked against the store before each use.

    A state is changed in place, so it has one user at a time: `take` removes it from the cache, and
    `keep` gives it back. A Run can therefore have several, each caught up when it is next taken.
    """

    def __init__(self, repository: RunRepository) -> None:
        self._repository = repository
        self._kept: deque[_Kept] = deque(maxlen=_MOST_KEPT)

    async def take(self, run_id: str, history: History | None = None) -> Tree:
        """The Run's present state, as `journals.load` gives it."""
        tree, last_commit, _ = self._remove(run_id, history) or (None, None, None)
        if tree and await journals.is_start_of_journal(self._repository, tree, last_commit):
            tree.history = history or History()
            await journals.catch_up(self._repository, tree)
            if not tree.root.ending:  # the commit that ends a Run can erase text from earlier ones
                return tree
        return await journals.load(self._repository, run_id, history)

    def keep(
        self, tree: Tree, last_commit: bytes | None = None, *, has_history: bool = False
    ) -> None:
        """Take over a state. The caller must be done with it before it next awaits.

        Give the bytes of a command as `last_commit`, since it may have landed after other events.
        Only a driver's state `has_history`.
        """
        if tree.root.ending:
            self._kept = deque((it for it in self._kept if it.tree.id != tree.id), _MOST_KEPT)
        # A fork or an undo quotes other Runs, and deleting one of those rewrites its journal.
        elif tree.seq >= LEAST_EVENTS and not (tree.rewound or tree.undoing):
            self._kept.append(_Kept(tree, last_commit, has_history))

    def clear(self) -> None:
        self._kept.clear()

    def _remove(self, run_id: str, history: History | None) -> _Kept | None:
        for index in reversed(range(len(self._kept))):
            if (kept := self._kept[index]).tree.id == run_id and _serves(kept, history):
                del self._kept[index]
                return kept
        return None


def _serves(kept: _Kept, history: History | None) -> bool:
    """Deleting a Run erases its text from the later journals of its session.

    Only the changed history shows that. So a driver, which sends its state to the model, may take
    only one that was folded with the same history.
    """
    if kept.tree.session is None:
        return True
    if history is None:
        return not kept.has_history
    return kept.has_history and replace(kept.tree.history, read_at=history.read_at) == history
