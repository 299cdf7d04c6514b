"""Hearing of other processes' commits, and catching up on those that were not heard."""

import asyncio
from collections.abc import Callable
from contextvars import Context

import asyncpg
import msgspec

from purra.core.values.errors import PurraError
from purra.repositories.listeners import ANYTHING, Listeners
from purra.repositories.postgres import queries as sql
from purra.repositories.postgres.pool import Pool
from purra.repositories.postgres.server import Server

CHANNEL = "purra"
# How often we catch up regardless, which is also how a dead connection is found.
CHECK_S = 5.0
# A notice holds 8,000 bytes, and an id up to 800.
_RUNS_IN_A_NOTICE = 9

_NOTICE = msgspec.json.Decoder(tuple[str, list[tuple[str | None, int]]])


def pack(writer: str, seqs: dict[str | None, int]) -> list[str]:
    items = list(seqs.items())
    return [
        msgspec.json.encode((writer, items[start : start + _RUNS_IN_A_NOTICE])).decode()
        for start in range(0, len(items), _RUNS_IN_A_NOTICE)
    ]


class Notices:
    """Keeps a connection listening while anyone watches. Our own writer tells of its commits."""

    def __init__(
        self, server: Server, listeners: Listeners, is_ours: Callable[[str], bool]
    ) -> None:
        self._pool, self._listeners, self._is_ours = Pool(server, 1), listeners, is_ours
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._check: asyncio.Task[None] | None = None
        self._listening: asyncpg.Connection | None = None
        self._stopped = False

    def start(self) -> None:
        if self._loop is not (loop := asyncio.get_running_loop()):
            self._loop, self._check = loop, None
            self._schedule(0)

    async def aclose(self) -> None:
        self._stopped = True
        self._pool.close()
        if self._timer:
            self._timer.cancel()
        if self._check and self._check.get_loop() is asyncio.get_running_loop():
            self._check.cancel()
            await asyncio.wait([self._check])

    def _schedule(self, pause_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        if self._loop and not self._stopped and not self._check:
            self._timer = self._loop.call_later(pause_s, self._ask, context=Context())

    def _ask(self) -> None:
        if not self._listeners:
            self._loop = None
            self._pool.hang_up()
            return
        self._check = asyncio.create_task(self._catch_up(), name="purra notices")
        self._check.add_done_callback(self._checked)

    def _checked(self, check: asyncio.Task[None]) -> None:
        self._check = None
        self._schedule(CHECK_S)

    async def _catch_up(self) -> None:
        try:
            seqs = await self._pool.run(self._listen)
        except PurraError:
            self._listeners.tell_all()  # each will meet the fault for itself, and report it
            return
        for run_id, seq in seqs.items():
            self._listeners.tell(run_id, seq)
        self._listeners.tell(None)

    async def _listen(self, db: asyncpg.Connection) -> dict[str, int]:
        """Listen first and then look, so that no commit falls between the two."""
        if db is not self._listening:
            await db.add_listener(CHANNEL, self._hear)
            db.add_termination_listener(self._lost)
            self._listening = db
        run_ids = self._listeners.run_ids()
        return dict.fromkeys(run_ids, ANYTHING) | await sql.last_seqs(db, run_ids)

    def _lost(self, db: asyncpg.Connection) -> None:
        self._schedule(0.05)  # not at once, or a loop that is ending would start a task

    def _hear(self, db: asyncpg.Connection, pid: int, channel: str, notice: str) -> None:
        try:
            writer, seqs = _NOTICE.decode(notice)
        except msgspec.DecodeError:  # another program's, on our channel
            return
        if not self._is_ours(writer):
            for run_id, seq in seqs:
                self._listeners.tell(run_id, seq)
