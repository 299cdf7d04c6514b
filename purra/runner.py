"""What an Agent and a Workflow have in common: driving, retrying and undoing stored Runs."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Generic, Self

import anyio

from purra.core.values.budgets import Budgets
from purra.core.values.checks import check_count, check_type
from purra.core.values.errors import PurraError, invalid
from purra.core.values.snapshot import Stranded, Undone
from purra.core.values.typevars import Output
from purra.engine import adoption
from purra.engine.drivers import Drivers
from purra.engine.retries import create_retry
from purra.engine.runtime import AgentRuntime
from purra.engine.undos import create_undo
from purra.engine.worker import Worker
from purra.repositories.memory import MemoryRepository
from purra.repositories.protocol import Lease, RunRepository
from purra.run import Run
from purra.run.root import RootHandle, resume


class Runner(Generic[Output]):
    def __init__(
        self,
        runtime: AgentRuntime,
        repository: RunRepository | None,
        budgets: Budgets | None,
        lease_s: float,
    ) -> None:
        self._runtime, self._budgets = runtime, budgets
        self._drivers = Drivers(_repository(repository), runtime, lease_s)
        # Those of each `invoke` and `stream` in progress, so that the test clock can wake them.
        self._unstored_drivers: dict[Drivers, None] = {}

    @property
    def name(self) -> str:
        """The name that is stored with each Run, and by which workers find their Runs."""
        return self._runtime.spec.name

    @property
    def repository(self) -> RunRepository:
        """The repository that stores the Runs."""
        return self._drivers.repository

    @property
    def budgets(self) -> Budgets | None:
        """The budgets for Runs that are not given their own."""
        return self._budgets

    @property
    def _budgets_or_default(self) -> Budgets:
        """The budgets for a Run whose caller, such as `invoke` or `ar run`, need not give any."""
        return self._budgets or Budgets(None)

    def replace(self, **changes: Any) -> "Runner[Output]":
        raise NotImplementedError

    async def resume(self, run_id: str) -> Run[Output]:
        """Continue a stored Run in this process, for example after a crash, and return its handle.

        If another process is running it, the handle follows it, and takes over if that process
        dies. Raises `unknown_run`, or `config_mismatch` if this code differs too much from the code
        that began the Run.
        """
        drivers = self._drivers
        drivers.check_open()
        asked_at = time.monotonic()
        tree = await drivers.states.take(run_id)
        drivers.outages.note_silence(asked_at)
        return Run(await resume(drivers, tree))

    async def retry(self, run_id: str, *, budgets: Budgets | None = None) -> Run[Output]:
        """Start a new Run that continues from where a failed or canceled Run stopped.

        Finished tool calls are not repeated. The new Run gets what was left of the budgets, unless
        you pass new ones. Calling this again returns the same Run, and cancelling the call does not
        stop that Run.

        Raises `run_active` or `run_completed` if there is nothing to retry, and `outcome_uncertain`
        if a write must be reconciled first. `docs/outages.md` has the other errors.
        """
        check_type("budgets", budgets, Budgets | None, "a Budgets")
        return await self._follow(partial(create_retry, origin_id=run_id, budgets=budgets))

    async def undo(self, run_id: str, *, by: str | None = None) -> Run[Undone]:
        """Start a new Run that rolls back an ended Run's writes, latest first.

        It calls each tool's `undo` function, and no model. If one fails, the earlier writes are
        left, and `retry` continues from there. `by` records who asked. Calling this again returns
        the same Run, and cancelling the call does not stop that Run.

        Raises `run_active` if the Run has not ended, and `outcome_uncertain` if a write must be
        reconciled first. `docs/undo.md` has the other errors.
        """
        check_type("by", by, str | None, "a string")
        return await self._follow(partial(create_undo, target_id=run_id, by=by))

    async def stranded(self) -> list[Stranded]:
        """List the unfinished Runs with this name that this code could not continue.

        Call it before a deploy. It changes nothing.
        """
        return await adoption.stranded(self._runtime, self.repository)

    async def work(self, *, concurrency: int = 32) -> None:
        """Run a worker, which executes stored Runs with this name, up to `concurrency` at once.

        It takes each Run that is ready and that no other process is running: one that was submitted
        with `start=False`, has come due, has been approved, or lost its process. It continues until
        it is cancelled or `aclose` is called. It then lets writes in progress finish, and releases
        its Runs to other workers.
        """
        check_count("concurrency", concurrency, least=1)
        self._drivers.check_open()
        await Worker(self._drivers, concurrency).run()

    async def aclose(self) -> None:
        """Stop working on Runs, and release them so that they can be resumed elsewhere.

        Writes in progress get `Limits.stop_grace_s` to finish. The repository and the gateway stay
        open.
        """
        with anyio.CancelScope(shield=True):
            await self._drivers.aclose()

    async def __aenter__(self) -> Self:
        if self._drivers.closed:
            self._drivers = Drivers(self.repository, self._runtime, self._drivers.lease_s)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _follow(self, create: Callable[..., Awaitable[tuple[str, Lease | None]]]) -> Run[Any]:
        """Create a retry or an undo and drive it, or resume it if it existed already."""
        drivers = self._drivers
        drivers.check_open()

        async def start() -> Run[Any]:
            asked_at = time.monotonic()
            run_id, lease = await create(drivers.repository, self._runtime, lease_s=drivers.lease_s)
            if lease is None:
                return await self.resume(run_id)
            handle = RootHandle(drivers.repository, run_id, self._runtime, drivers)
            await handle.link_and_start(drivers, lease, asked_at)
            return Run(handle)

        return await drivers.shielded(start())

    def _default_budgets(self) -> Budgets:
        if self._budgets is None:
            raise PurraError(
                "budgets_required",
                f"A Run needs budgets, given to submit or to the {self._runtime.spec.kind}. For no "
                "token limit, pass budgets=Budgets(max_run_generation_tokens=None).",
            )
        return self._budgets


def _repository(given: RunRepository | None) -> RunRepository:
    if given is None:
        return MemoryRepository()
    if not hasattr(given, "claim_next"):
        raise invalid(f"repository must be like SqliteRepository(path), not {given!r}.")
    return given
