"""Assigns calls to instances, starting and stopping instances as needed."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from purra.faas.server.instance import Call, Instance
from purra.faas.server.registry import Registry
from purra.faas.server.replies import PlatformError

_SWEEP_INTERVAL_S = 0.2


class InstanceScheduler:
    """Keeps at most `limit` instances, and stops those that have been idle for `idle_s`.

    A call with an owner runs in that owner's instance. Any other call gets an instance to itself.
    At a limit, the idle instance nearest its expiry is evicted. If none is idle, the call waits.
    """

    def __init__(self, registry: Registry, folder: Path, limit: int, idle_s: float) -> None:
        self._registry = registry
        self._folder = folder
        self._limit = limit
        self._idle_s = idle_s
        self._expiries: dict[Instance, float] = {}
        self._freed = asyncio.Event()
        self._closed = False

    @asynccontextmanager
    async def acquire(self, call: Call) -> AsyncIterator[Instance]:
        """Wait until an instance can take `call`, and reserve it for the duration of the block."""
        while (instance := self._find_or_start(call)) is None:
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

    async def sweep_periodically(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_INTERVAL_S)
            self._sweep()

    def close(self) -> None:
        """Kill every instance, and fail the calls that are waiting for one."""
        self._closed = True
        for instance in list(self._expiries):
            self._stop(instance)
        self._wake()

    def _find_or_start(self, call: Call) -> Instance | None:
        """Return an instance that can take `call` now, or None if the call must wait."""
        if self._closed:
            raise PlatformError(
                500, 4001, "Fail to start an instance. err: the server is stopping."
            )
        self._sweep()
        siblings = [each for each in self._expiries if each.function is call.function]
        own = [each for each in siblings if each.owner == call.owner and not each.retired]
        if own and any(call.owner):
            return own[0] if _has_capacity(own[0], call) else None
        # Calls with no owner never share a process at once, so a crash fails only one of them.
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
                self._stop(min(idle, key=self._expiries.__getitem__))
        instance = Instance(call, self._folder)
        self._expiries[instance] = _now() + self._idle_s
        return instance

    def _sweep(self) -> None:
        """Remove dead instances, and idle ones that are retired, expired or running old code."""
        for instance, expiry in list(self._expiries.items()):
            current = self._registry.functions.get(instance.function.spec.name)
            unwanted = instance.retired or instance.function is not current or expiry <= _now()
            if not instance.is_alive or (unwanted and not instance.calls):
                self._stop(instance)

    def _stop(self, instance: Instance) -> None:
        del self._expiries[instance]
        instance.stop()

    def _wake(self) -> None:
        self._freed.set()
        self._freed.clear()


def _has_capacity(instance: Instance, call: Call) -> bool:
    if len(instance.calls) >= int(call.function.spec.concurrent_num):
        return False
    in_session = sum(other.session_id == call.session_id for other in instance.calls)
    return not call.session_id or in_session < call.concurrency


def _now() -> float:
    return asyncio.get_running_loop().time()
