"""One process's connection to the store, with its latency and its faults."""

from dataclasses import dataclass
from functools import partialmethod

from purra import PurraError

_CHANGES = ("create", "append", "claim", "claim_next", "renew", "release")
_CHANGES += ("put_to_sleep", "join_session", "change_quotas", "delete")


@dataclass
class Request:
    method: str
    args: tuple
    options: dict
    reply: object


class Link:
    """A `RunRepository`. A request that was sent arrives even if its sender is cancelled or dies.

    While a partition or an outage lasts, requests and replies either wait for its end, as with
    PostgreSQL, or raise `storage_failed`, as with SQLite.
    """

    def __init__(self, world, process):
        self._world, self._process = world, process
        self.closed = False
        # Each is called once, when a worker next asks for Runs.
        self.at_next_claim = []

    async def _call(self, method, *args, **options):
        if self.closed:
            raise PurraError("closed", "The repository is closed.")
        request = Request(method, args, options, self._world.loop.create_future())
        self._travel(self._arrive, request)
        while method == "claim_next" and self.at_next_claim:
            self.at_next_claim.pop()()
        result = await request.reply
        if method == "append" and result:
            self._world.store.acknowledged.append(args[0])
        return result

    list_runs = partialmethod(_call, "list_runs")
    pending = partialmethod(_call, "pending")
    delete = partialmethod(_call, "delete")
    create = partialmethod(_call, "create")
    append = partialmethod(_call, "append")
    read = partialmethod(_call, "read")
    head = partialmethod(_call, "head")
    history = partialmethod(_call, "history")
    claim = partialmethod(_call, "claim")
    claim_next = partialmethod(_call, "claim_next")
    renew = partialmethod(_call, "renew")
    release = partialmethod(_call, "release")

    def _travel(self, step, *args, after_s=0):
        world = self._world
        latency_s = world.scenario.latency_s * (0.1 + world.random.random()) / 2
        world.outside.call_later(after_s + latency_s, step, *args)

    def _fault(self, *kinds):
        return self._world.faults.active(self._process, kinds)

    def _arrive(self, request):
        world, changes = self._world, request.method in _CHANGES
        if cut := self._fault("partition", "outage"):
            if not cut.hangs:
                self._refuse(request, "fails")
            # A request that nobody waits for any longer may or may not be lost.
            elif (self._process.alive and not request.reply.done()) or world.chance(0.5):
                self._travel(self._arrive, request, after_s=cut.ended - world.now)
            return
        if changes and self._strikes("failed commits"):
            self._refuse(request, "fails")
            return
        try:
            result = world.store.perform(
                self._process, request.method, request.args, request.options
            )
        except PurraError as error:
            result = error
        if changes and self._strikes("lost acknowledgements"):
            self._refuse(request, "loses its acknowledgement")
        else:
            self._travel(self._reply, request, result)

    def _strikes(self, kind):
        fault = self._fault(kind)
        return fault and self._world.chance(fault.rate)

    def _reply(self, request, result):
        cut = self._fault("partition", "outage")
        if cut is None:
            _resolve(request, result)
        elif cut.hangs:
            self._travel(self._reply, request, result, after_s=cut.ended - self._world.now)
        else:
            self._refuse(request, "loses its acknowledgement")

    def _refuse(self, request, how):
        if request.method in _CHANGES and request.method != "claim_next":
            self._world.log(f"{request.method} {how}", self._process)
        self._travel(_resolve, request, PurraError("storage_failed", "The store is away."))

    def watch(self, run_id, listener):
        """Notices come late, and those that come together are merged."""
        world, waiting, watching = self._world, [], True

        def hear(seq, segment):
            if not waiting:
                delay_s = world.random.uniform(0, world.scenario.notice_delay_s)
                self._process.call_later(delay_s, deliver)
            waiting.append((seq, segment if world.chance(0.5) else None))

        def deliver():
            if cut := self._fault("partition", "outage"):
                self._process.call_later(cut.ended - world.now, deliver)
            elif watching:
                seq, segment = max(waiting, key=lambda notice: notice[0])
                waiting.clear()
                listener(seq, segment)

        def unwatch():
            nonlocal watching
            watching = False
            remove()

        remove = world.store.repository.watch(run_id, hear)
        return unwatch


class FullLink(Link):
    """It also has each of the optional protocols."""

    supports_timers = supports_labels = supports_priorities = supports_queues = supports_quotas = (
        True
    )
    list_due = partialmethod(Link._call, "list_due")
    join_session = partialmethod(Link._call, "join_session")
    list_holders = partialmethod(Link._call, "list_holders")
    list_queued = partialmethod(Link._call, "list_queued")
    find_message = partialmethod(Link._call, "find_message")
    quota_usage = partialmethod(Link._call, "quota_usage")
    list_quotas = partialmethod(Link._call, "list_quotas")
    change_quotas = partialmethod(Link._call, "change_quotas")
    is_reserved = partialmethod(Link._call, "is_reserved")
    _follows_deleted = partialmethod(Link._call, "_follows_deleted")
    _mark_follows_deleted = partialmethod(Link._call, "_mark_follows_deleted")

    @property
    def _keeps_marks(self):
        """Only the built-in stores do. Where nothing is erased, this one is like a user's own."""
        return self._world.scenario.has("erasures")

    async def put_to_sleep(self, lease, *, seq, until):
        """`until` is by the caller's clock, so a store with its own must convert it."""
        skew_s = self._world.outside.clock_error_s - self._process.clock_error_s
        return await self._call("put_to_sleep", lease, seq=seq, until=until + skew_s)


def _resolve(request, result):
    if request.reply.done():
        return
    if isinstance(result, PurraError):
        request.reply.set_exception(result)
    else:
        request.reply.set_result(result)
