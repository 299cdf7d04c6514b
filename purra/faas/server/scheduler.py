"""Which instance a call runs in, how many there are, and when they go."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from purra.faas.server.instance import Call, Instance
from purra.faas.server.registry import Registry
from purra.faas.server.replies import Refusal

_SWEEP_S = 0.2


class Pool:
    def __init__(self, registry: Registry, folder: Path, limit: int, idle_s: float) -> None:
        self._registry = registry
        self._folder = folder
        self._limit = limit
        self._idle_s = idle_s
        self._expiries: dict[Instance, float] = {}
        self._freed = asyncio.Event()
        self._closed = False

    @asynccontextmanager
    async def place(self, call: Call) -> AsyncIterator[Instance]:
        """Wait for room in an instance, and hold it."""
        while (instance := self._find(call)) is None:
            await self._freed.wait()
        instance.calls.add(call)
        try:
            yield instance
        finally:
            instance.calls.remove(call)
            if instance in self._expiries:
                self._expiries[instance] = _now() + max(self._idle_s, call.session_ttl_s)
            self._sweep()
            self._wake()

    async def reap(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            self._sweep()

    def close(self) -> None:
        self._closed = True
        for instance in list(self._expiries):
            self._drop(instance)
        self._wake()

    def _find(self, call: Call) -> Instance | None:
        if self._closed:
            raise Refusal(500, 4001, "Fail to start an instance. err: the server is stopping.")
        self._sweep()
        siblings = [each for each in self._expiries if each.function is call.function]
        own = [each for each in siblings if each.owner == call.owner and not each.retired]
        if own and any(call.owner):
            return own[0] if _has_room(own[0], call) else None
        # Calls with no owner do not overlap in a process, so one's crash cannot fail another.
        if idle := [each for each in own if not each.calls]:
            return idle[0]
        limits = (
            (siblings, int(call.function.spec.max_instance)),
            (self._expiries, self._limit),
        )
        for group, limit in limits:
            if len(group) >= limit:
                if not (idle := [each for each in group if not each.calls]):
                    return None
                self._drop(min(idle, key=self._expiries.__getitem__))
        instance = Instance(call, self._folder)
        self._expiries[instance] = _now() + self._idle_s
        return instance

    def _sweep(self) -> None:
        for instance, expiry in list(self._expiries.items()):
            current = self._registry.functions.get(instance.function.spec.name)
            unwanted = instance.retired or instance.function is not current or expiry <= _now()
            if not instance.is_alive or (unwanted and not instance.calls):
                self._drop(instance)

    def _drop(self, instance: Instance) -> None:
        del self._expiries[instance]
        instance.stop()

    def _wake(self) -> None:
        self._freed.set()
        self._freed.clear()


def _has_room(instance: Instance, call: Call) -> bool:
    if len(instance.calls) >= int(call.function.spec.concurrent_num):
        return False
    in_session = sum(other.session_id == call.session_id for other in instance.calls)
    return not call.session_id or in_session < call.concurrency


def _now() -> float:
    return asyncio.get_running_loop().time()
