"""Assigns calls to instances, starting and stopping instances as needed."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from purra.faas.server.import_check import ImportCheck
from purra.faas.server.instance import Call, Instance
from purra.faas.server.registry import Function, Registry
from purra.faas.server.replies import PlatformError
from purra.faas.server.spec import Spec

_SWEEP_INTERVAL_S = 0.2

_log = logging.getLogger("purra.faas")


class InstanceScheduler:
    """Keeps at most `limit` instances, and stops those that have been idle for `idle_s`.

    A call with an owner runs in that owner's instance. Any other call gets an instance to itself.
    At a limit, the idle instance nearest its expiry is evicted. If none is idle, the call waits.
    An instance that is running its pre-stop hook takes no calls, but counts towards the limits.
    """

    def __init__(self, registry: Registry, folder: Path, limit: int, idle_s: float) -> None:
        self._registry = registry
        self._folder = folder
        self._limit = limit
        self._idle_s = idle_s
        self._expiries: dict[Instance, float] = {}
        self._stopping: dict[Instance, asyncio.Task[None]] = {}
        self._freed = asyncio.Event()
        self._closed = False
        self._import_check = ImportCheck(folder)
        # Called before a function's code is loaded.
        self.on_load: Callable[[Spec], None] = lambda _: None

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

    async def check_imports(self, spec: Spec) -> list[str]:
        """Return any warnings, or raise why the code cannot be imported. It takes no instance."""
        self.on_load(spec)
        return await self._import_check.run(spec)

    def retire(self, function: Function) -> None:
        """Have new calls load the function's code again. Those in flight finish on the old."""
        for instance in self._expiries:
            instance.retired |= instance.function is function
        self._sweep()
        self._wake()

    async def sweep_periodically(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_INTERVAL_S)
            self._sweep()

    async def close(self) -> None:
        """Stop every instance, and fail the calls that are waiting for one.

        This waits for the pre-stop hooks. Cancelling it kills their instances at once.
        """
        self._closed = True
        self._import_check.close()
        for instance in list(self._expiries):
            self._stop(instance)
        self._wake()
        await asyncio.gather(*self._stopping.values())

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
        stopping_siblings = sum(each.function is call.function for each in self._stopping)
        if not (
            self._make_room(siblings, stopping_siblings, int(call.function.spec.max_instance))
            and self._make_room(list(self._expiries), len(self._stopping), self._limit)
        ):
            return None
        self.on_load(call.function.spec)
        instance = Instance(call, self._folder)
        self._expiries[instance] = _now() + self._idle_s
        return instance

    def _make_room(self, running: list[Instance], stopping: int, limit: int) -> bool:
        """Evict an idle instance if the group is full. Return whether there is room already."""
        if len(running) + stopping < limit:
            return True
        idle = [each for each in running if not each.calls]
        if stopping:  # room is on its way, so evict another only if that is quicker
            idle = [each for each in idle if not each.needs_pre_stop]
        if not idle:
            return False
        evicted = min(idle, key=self._expiries.__getitem__)
        self._stop(evicted)
        return evicted not in self._stopping

    def _sweep(self) -> None:
        """Remove dead instances, and idle ones that are retired, expired or running old code."""
        for instance, expiry in list(self._expiries.items()):
            current = self._registry.functions.get(instance.function.spec.name)
            unwanted = instance.retired or instance.function is not current or expiry <= _now()
            if not instance.is_alive or (unwanted and not instance.calls):
                self._stop(instance)

    def _stop(self, instance: Instance) -> None:
        del self._expiries[instance]
        if not instance.needs_pre_stop:
            instance.kill()
            return
        self._stopping[instance] = task = asyncio.create_task(self._pre_stop(instance))
        # A callback, since it runs even if the task is cancelled before it starts.
        task.add_done_callback(lambda _: self._remove(instance))

    async def _pre_stop(self, instance: Instance) -> None:
        """Run the hook once the instance's calls have ended. It has any only at shutdown."""
        spec = instance.function.spec
        with suppress(TimeoutError):
            async with asyncio.timeout(spec.pre_stop_timeout_s):
                while instance.calls:
                    await self._freed.wait()
        if instance.calls or not instance.needs_pre_stop:
            _log.warning("%s: pre_stop was skipped, as a call did not finish.", spec.name)
        else:
            await instance.run_pre_stop()

    def _remove(self, instance: Instance) -> None:
        del self._stopping[instance]
        instance.kill()
        self._wake()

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
