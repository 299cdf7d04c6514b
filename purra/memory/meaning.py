"""Search by meaning, which never lets a failing embedder fail an `add` or a `search`."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from purra.core.values.errors import PurraError
from purra.memory import vectors
from purra.memory.stores.base import Store
from purra.memory.values import Memory
from purra.memory.vectors import Embed
from purra.process import callbacks

# How long `add`, `update` and `search` wait for the embedder, in all.
TIMEOUT_S = 15.0
_BATCH = 32
_RETRY_REFUSED_S = 600.0
# An embedder that fails on this text is down. One that takes it has refused some other text.
_HARMLESS_TEXT = "Hello."

_log = logging.getLogger("purra")


class SemanticSearch:
    """Keeps a vector for each memory. One that was stored without gets it from a later search."""

    def __init__(self, store: Store, embed: Embed) -> None:
        self._store, self._embed = store, embed
        # When a search may next try each text that the embedder has refused, by its place.
        self._retry_at: dict[int, float] = {}

    async def vector_of(self, text: str) -> bytes | None:
        """None if the embedder fails. Raises if the vector is not of the store's size."""
        vector = None
        async with _going_on_if_it_fails(TIMEOUT_S):
            [vector] = await vectors.of_texts(self._embed, [text])
        if vector:
            vectors.check_size(len(vector), await self._store.vector_size())
        return vector

    async def similarities(self, owner: str, question: str) -> dict[int, float]:
        """How close each of the owner's memories is to the question, or {} if that is unknown."""
        began = time.monotonic()
        if (vector := await self.vector_of(question)) is None:
            return {}
        stored = await self._store.vectors(owner)
        known = {place: it for place, it in stored.items() if it is not None}
        missing = [it for it in stored.keys() - known.keys() if self._retry_at.get(it, 0) <= began]
        if memories := await self._store.fetch(owner, sorted(missing)[-_BATCH:]):
            made: dict[int, bytes] = {}
            async with _going_on_if_it_fails(began + TIMEOUT_S - time.monotonic()):
                await self._embed_into(made, memories)
            await self._keep(made, memories, len(vector))
            known |= made
        return await callbacks.call(vectors.similarities, vector, known)

    async def reembed(self) -> int:
        """Replace every vector. The old ones are dropped once the embedder has shown it works."""
        count = last_place = 0
        while page := await self._store.page(last_place, _BATCH):
            made: dict[int, bytes] = {}
            await self._embed_into(made, page)
            if not last_place:
                await self._store.drop_vectors()
            await self._keep(made, page, await self._store.vector_size())
            count, last_place = count + len(made), max(page)
        return count

    async def _embed_into(self, made: dict[int, bytes], memories: Mapping[int, Memory]) -> None:
        """Leave out the texts that the embedder refuses, and raise if it is down.

        `made` is filled in place, so that a timeout keeps what came before it.
        """
        batches, refused = [list(memories)], []
        while batches:
            places = batches.pop()
            try:
                found = await vectors.of_texts(self._embed, [memories[it].text for it in places])
            except PurraError as error:
                if error.code != "embedding_failed":
                    raise
                await vectors.of_texts(self._embed, [_HARMLESS_TEXT])
                if half := len(places) // 2:
                    batches += places[:half], places[half:]
                else:
                    self._retry_at[places[0]] = time.monotonic() + _RETRY_REFUSED_S
                    refused.append(memories[places[0]].id)
            else:
                made |= zip(places, found, strict=True)
        if refused:
            ids = ", ".join(refused)
            _log.warning("The embedder refuses these memories, so only words find them: %s", ids)

    async def _keep(
        self, made: Mapping[int, bytes], memories: Mapping[int, Memory], size: int | None
    ) -> None:
        for vector in made.values():
            vectors.check_size(len(vector), size := size or len(vector))
        if made:
            await self._store.set_vectors(memories, made)


@asynccontextmanager
async def _going_on_if_it_fails(timeout_s: float) -> AsyncIterator[None]:
    """Log the embedder's failure, or that it took too long, and leave the block."""
    try:
        async with asyncio.timeout(timeout_s):
            yield
        return
    except TimeoutError:
        problem = f"The embedder gave no answer in {TIMEOUT_S:g} s."
    except PurraError as error:
        if error.code != "embedding_failed":
            raise
        problem = error.message
    _log.warning("%s Long-term memory falls back to keyword search.", problem)
