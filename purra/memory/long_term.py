"""`LongTermMemory`: checks its arguments, and joins the store, the ranking and the embedder."""

import builtins
import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from os import PathLike
from typing import Literal, Self

from purra.core.values.checks import check_choice, check_count, check_type
from purra.core.values.errors import invalid
from purra.memory import for_agents, ranking, words
from purra.memory.for_agents import OwnerOf, Provider
from purra.memory.meaning import SemanticSearch
from purra.memory.stores import open_store
from purra.memory.stores.base import ID_DIGITS, Version, digest, is_id
from purra.memory.values import (
    MAX_TEXT,
    Memory,
    check_id,
    check_owner,
    check_source,
    check_text,
    in_utc,
    unknown_memory,
)
from purra.memory.vectors import Embed
from purra.process import callbacks, clock
from purra.tools.base import Tool


class LongTermMemory:
    """Stores and searches facts that an agent should remember from one session to the next.

    Each memory belongs to an `owner`, such as a user id. Connect the store to an Agent with `tools`
    and `provider`, and close it with `aclose` or `async with`. See `docs/memory.md`.

    - `location` is a SQLite path or a postgresql:// URL, and may be the same as a repository's.
    - `embed` turns a list of texts into their vectors, and adds semantic search to keyword search.
    - `create=False` requires the store to exist already. It is opened on first use.
    """

    def __init__(
        self, location: str | PathLike[str], *, embed: Embed | None = None, create: bool = True
    ) -> None:
        if embed is not None:
            check_type("embed", embed, Callable, "a function from a list of texts to their vectors")
        self._store = open_store(location, create=create)
        self._meaning = None if embed is None else SemanticSearch(self._store, embed)

    def __repr__(self) -> str:
        return f"LongTermMemory({self._store.address!r})"

    async def add(
        self,
        owner: str,
        text: str,
        *,
        source: str | None = None,
        at: datetime | None = None,
        key: str | None = None,
    ) -> str:
        """Store a memory, and return its id. Raises `limit_exceeded` above 10,000 characters.

        `source` says where it came from, for `list` and `forget`. `at` is its date, by default now.
        `key` is an idempotency key: one that this owner has used before adds nothing and returns
        the same id, even if that memory has since been forgotten.
        """
        check_owner(owner)
        check_source(source)
        if key is not None and not (isinstance(key, str) and key):
            raise invalid(f"key must be a string that is not empty, not {key!r:.80}.")
        id = secrets.token_hex(ID_DIGITS // 2) if key is None else digest(owner, key)[:ID_DIGITS]
        # A repeat must not depend on the embedder, nor send it a text that has been forgotten.
        is_repeat = key and self._meaning and await self._store.knows(owner, id)
        await self._store.add(owner, id, source, await self._version(text, at, embed=not is_repeat))
        return id

    async def search(self, owner: str, query: str, *, limit: int = 10) -> builtins.list[Memory]:
        """Return the owner's memories that best match `query`, best first.

        The query is plain text, with no special syntax.
        """
        check_owner(owner)
        check_type("query", query, str, "a string")
        check_count("limit", limit, least=1)
        if len(query) > MAX_TEXT:  # a question about a long document is at one of its ends
            query = f"{query[: MAX_TEXT // 2 - 1]}\n{query[-MAX_TEXT // 2 :]}"
        matches = await self._store.matches(owner, words.of_question(query))
        if not matches:
            return []
        scores = await callbacks.call(ranking.by_words, matches)
        if self._meaning and query.strip():
            scores = ranking.combined(scores, await self._meaning.similarities(owner, query))
        places = ranking.best_first(scores, limit)
        found = await self._store.fetch(owner, places)
        return [found[it] for it in places if it in found]

    async def list(
        self, owner: str, *, source: str | None = None, limit: int | None = None
    ) -> builtins.list[Memory]:
        """Return the owner's memories, or only those from one `source`, latest first."""
        check_owner(owner)
        check_source(source)
        if limit is not None:
            check_count("limit", limit, least=1)
        return await self._store.latest(owner, source, limit)

    async def update(self, owner: str, id: str, text: str) -> None:
        """Replace a memory's text, and date it now. Raises `unknown_memory`.

        The earlier text stays in its `history`.
        """
        check_owner(owner)
        check_id(id)
        if not is_id(id) or not await self._store.update(owner, id, await self._version(text)):
            raise unknown_memory(id)

    async def history(self, owner: str, id: str) -> builtins.list[Memory]:
        """Return each version of a memory, ending with the current one. Raises `unknown_memory`."""
        check_owner(owner)
        check_id(id)
        if not is_id(id) or not (versions := await self._store.history(owner, id)):
            raise unknown_memory(id)
        return versions

    async def forget(self, owner: str, *, id: str | None = None, source: str | None = None) -> int:
        """Delete one memory, or all from one `source`, and return how many were deleted.

        Their earlier versions are deleted too. Given both `id` and `source`, this deletes the
        memory only if it has that source.
        """
        check_owner(owner)
        check_source(source)
        if id is None and source is None:
            raise invalid("forget needs an id or a source. To erase everything, use forget_all.")
        if id is not None:
            check_id(id)
            if not await self._store.knows(owner, id):  # which spares a SQLite file its rebuild
                return 0
        return await self._store.forget(owner, id, source)

    async def forget_all(self, owner: str) -> int:
        """Delete all of an owner's memories and the owner's name. Return how many there were."""
        check_owner(owner)
        return await self._store.forget(owner, None, None)

    async def reembed(self) -> int:
        """Recompute the vectors of all memories with `embed`, and return how many were made.

        Call it after you change the embedding model. It skips a text that `embed` refuses, and
        raises `embedding_failed` if `embed` fails regardless of the text.
        """
        if not self._meaning:
            raise invalid("reembed needs an embedder. Give LongTermMemory one, as embed=.")
        return await self._meaning.reembed()

    def tools(
        self, owner: OwnerOf, *, policy: Literal["write", "confirm"] = "write"
    ) -> builtins.list[Tool]:
        """Return the tools `remember`, `recall` and `forget`, to give to an Agent.

        `owner(scope)` returns whose memories a Run uses, as in `lambda scope: scope["user"]`. With
        `policy="confirm"`, a person must approve each change.
        """
        _check_owner_function(owner)
        check_choice("policy", policy, ("write", "confirm"))
        return for_agents.make_tools(self, self._store.knows, owner, policy)

    def provider(self, owner: OwnerOf, *, limit: int = 10) -> Provider:
        """Return a context provider that gives each Run the memories that match its message.

        Pass it in `Context(providers=[...])`. `owner` is as for `tools`.
        """
        _check_owner_function(owner)
        check_count("limit", limit, least=1)
        return for_agents.make_provider(self, owner, limit)

    async def aclose(self) -> None:
        """Close the store. Any later call raises `closed`."""
        await self._store.aclose()

    async def __aenter__(self) -> Self:
        await self._store.open()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _version(self, text: str, at: datetime | None = None, embed: bool = True) -> Version:
        check_text(text)
        at = datetime.fromtimestamp(clock.now(), UTC) if at is None else in_utc(at)
        self._store.check_open()  # before the text goes to the embedder
        vector = await self._meaning.vector_of(text) if self._meaning and embed else None
        return Version.of(text, at, words.of_memory(text, at), vector)


def _check_owner_function(owner: object) -> None:
    wanted = 'a function of the Run\'s scope, such as lambda scope: scope["user"]'
    check_type("owner", owner, Callable, wanted)
