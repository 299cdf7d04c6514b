"""Finds the Runs of a lineage, by following the record that each has of the next.

A lineage is a chain, such as A, B, C. If B is deleted, A can be forked again, as D. Then C and D
share a lineage, but each is on a chain of its own.
"""

from purra.core.machine import forks
from purra.core.machine.state import Tree
from purra.engine import journals
from purra.repositories.protocol import RunRepository


async def runs_of_lineage(repository: RunRepository, origin: Tree) -> tuple[list[Tree], bool]:
    """The Runs of its lineage, ending with the last, and whether any is missing from among them.

    Those before `origin` add no write that it does not know. But those on another chain may.
    """
    chain, has_gaps = await starting_at(repository, origin)
    other = await _other_chain(repository, origin)
    return [*chain, *other], has_gaps or bool(other)


async def has_other_chain(repository: RunRepository, origin: Tree) -> bool:
    """Whether a Run before it was deleted, and the lineage has since been forked before that."""
    return any(len(forks.followers(it)) > 1 for it in await _other_chain(repository, origin))


async def _other_chain(repository: RunRepository, origin: Tree) -> list[Tree]:
    """The chain from the lineage's first Run, if a deletion has cut `origin` off from it."""
    first = origin.first_id and await journals.load_if_present(repository, origin.first_id)
    if not first or first.created_at != origin.first_created_at:  # its id may have been reused
        return []
    chain, _ = await starting_at(repository, first)
    return [] if any(it.id == origin.id for it in chain) else chain


async def starting_at(repository: RunRepository, tree: Tree) -> tuple[list[Tree], bool]:
    """A Run and those that follow it, and whether a deletion has cut any off from them."""
    chain = [tree]
    while followers := forks.followers(chain[-1]):
        if (follower := await load_follower(repository, followers[-1])) is None:
            return chain, True
        chain.append(follower)
    # A Run is followed for a second time only once its first follower has been deleted.
    return chain, any(len(forks.followers(it)) > 1 for it in chain)


async def load_follower(repository: RunRepository, record: forks.Follower) -> Tree | None:
    tree = await journals.load_if_present(repository, record.run_id)
    return tree if tree and tree.created_at == record.created_at else None
