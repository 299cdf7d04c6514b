"""What our stores remember of a deletion: which Runs may have heard the deleted Run's words."""

from typing import Protocol, runtime_checkable


@runtime_checkable
class MarksDeletions(Protocol):
    """`delete` marks each later Run of the session, and `history` withholds a marked Run's `whole`
    transcript. No journal holds the mark, so a copy of a Run must carry it over.
    """

    async def _follows_deleted(self, run_id: str) -> bool: ...
    async def _mark_follows_deleted(self, run_id: str) -> None: ...
