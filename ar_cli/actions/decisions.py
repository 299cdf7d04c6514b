"""The subcommands of `ar runs` that decide pending items or steer. None of them drives a Run."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ar_cli.actions.batches import Batch
from ar_cli.output import tables
from ar_cli.output.console import Console
from ar_cli.output.pending import pending_call_text
from purra import Happened, NotHappened, PurraError, Run, RunRepository
from purra.core.values.errors import invalid
from purra.operations import batches
from purra.operations.deciding import has_message, is_decided, read_arguments, with_code
from purra.operations.lookup import find_call, find_run, is_workflow, root_id, undo_target
from purra.operations.pending_items import ItemSelection
from purra.operations.wording import count
from purra.runner import Runner

# It is given a Run, and the prefix of a call's id, if any.
_Decide = Callable[[Run[Any], str | None], Awaitable[None]]
_NEEDS_ONE_CALL = "--arguments is for one call. Give one Run's id, and no filter."


@dataclass
class Decisions:
    """One method for each subcommand. An id may be a unique prefix, and a call's may be left out.

    `approve` and `reject` take `RUN [CALL]` or several Runs, or with no ids, the selection.
    """

    repository: RunRepository
    runner: Runner[Any] | None
    by: str | None
    console: Console
    as_json: bool
    _batch: Batch = field(init=False)
    _needs_driver: bool = False

    def __post_init__(self) -> None:
        self._batch = Batch(self.console, self.as_json, is_single=True)

    async def approve(
        self, ids: Sequence[str], selection: ItemSelection, arguments: str | None, *, yes: bool
    ) -> None:
        amended = None if arguments is None else read_arguments("--arguments", arguments)
        if amended is not None and (
            not ids or await batches.names_several_runs(self.repository, ids)
        ):
            raise invalid(_NEEDS_ONE_CALL)

        def send(run: Run[Any], call_id: str) -> Awaitable[None]:
            return run.approve(call_id, arguments=amended, by=self.by)

        decide = self._for_call("approval", "approved", send, amended)
        await self._decide_any(ids, selection, decide, "Approve", yes)

    async def reject(
        self, ids: Sequence[str], selection: ItemSelection, reason: str, *, yes: bool
    ) -> None:
        decide = self._for_call(
            "approval", "rejected", lambda run, call_id: run.reject(call_id, reason, by=self.by)
        )
        await self._decide_any(ids, selection, decide, "Reject", yes)

    async def answer(self, run_id: str, prefix: str | None, value: str) -> None:
        decide = self._for_call(
            "input", "answered", lambda run, call_id: run.answer(call_id, value, by=self.by)
        )
        await self._decide_one(run_id, prefix, decide)

    async def resolve(
        self, run_id: str, prefix: str | None, result: str | None, error: str | None
    ) -> None:
        def send(run: Run[Any], call_id: str) -> Awaitable[None]:
            return run.resolve(call_id, result, error=error, by=self.by)

        await self._decide_one(run_id, prefix, self._for_call("external", "resolved", send))

    async def reconcile(self, run_id: str, prefix: str | None, result: str | None) -> None:
        def send(run: Run[Any], call_id: str) -> Awaitable[None]:
            outcome = NotHappened() if result is None else Happened(result)
            return run.reconcile(call_id, outcome, by=self.by)

        await self._decide_one(run_id, prefix, self._for_call("uncertain", "reconciled", send))

    async def steer(self, run_id: str, message: str, key: str | None) -> None:
        async def send(run: Run[Any], _: str | None) -> None:
            repeated = key is not None and await has_message(run, key)
            await run.steer(message, key=key, by=self.by)
            line = f"Steered Run {run.id}."
            if repeated:
                line = f"Run {run.id} has had a message with that key, so nothing was added."
            await self._report(run, {"decision": "steered", "key": key, "repeated": repeated}, line)
            if not (repeated or self.as_json) and (await run.snapshot()).status == "waiting":
                self.console.note("The Run reads the message once its pending items are decided.")

        await self._decide_one(run_id, None, send)

    def _for_call(
        self,
        kind: str,
        verb: str,
        send: Callable[[Run[Any], str], Awaitable[None]],
        amended: dict[str, Any] | None = None,
    ) -> _Decide:
        async def decide(run: Run[Any], prefix: str | None) -> None:
            call_id, tool, asked = await find_call(run, prefix, kind=kind)
            is_repeat = await is_decided(run, call_id, kind)
            await send(run, call_id)
            arguments = asked if amended is None else amended
            data = {"decision": verb, "call_id": call_id, "tool": tool, "arguments": arguments}
            what = "the undo of call" if await undo_target(run) else "call"
            line = f"{verb.capitalize()} {what} {call_id} of Run {run.id}"
            await self._report(run, data, f"{line}: {pending_call_text(call_id, tool, arguments)}")
            if is_repeat:
                self.console.note(f"Call {call_id} was already {verb}, so nothing changed.")

        return decide

    async def _decide_any(
        self, ids: Sequence[str], selection: ItemSelection, decide: _Decide, verb: str, yes: bool
    ) -> None:
        repository, batch = self.repository, self._batch
        if ids and not await batches.names_several_runs(repository, ids):
            await self._decide_one(ids[0], ids[1] if ids[1:] else None, decide)
            if ids[1:] and await batches.run_exists(repository, ids[1]):
                self.console.note(f"{ids[1]} was taken for a call. The Run {ids[1]} is unchanged.")
            return
        batch.is_single = False
        calls: list[tuple[str, str | None]] = [(it, None) for it in dict.fromkeys(ids)]
        if not ids:
            if not (items := await batches.match_approvals(repository, selection)):
                self.console.note("No call that waits for approval matches.")
                return
            question = f"{verb} {count(len(items), 'call')}?"
            await batch.confirm(tables.pending_table(items), question, yes=yes)
            calls = [(item.run_id, item.call_id) for item in items]

        async def decide_whole_id(call: tuple[str, str | None]) -> None:
            run_id, call_id = call
            open_run = batches.open_one_of_several if ids else Run.open
            await self._decide(await open_run(repository, run_id), call_id, decide)

        await batches.for_each(((it[0], it) for it in calls), decide_whole_id, batch.refuse)
        if self._needs_driver:
            self.console.note("The Runs continue under `ar worker` or `ar resume`.")
        batch.finish()

    async def _decide_one(self, run_id: str, prefix: str | None, decide: _Decide) -> None:
        await self._decide(await find_run(self.repository, run_id), prefix, decide)
        if self._needs_driver:
            self.console.note("The Run continues under `ar worker` or `ar resume`.")

    async def _decide(self, run: Run[Any], prefix: str | None, decide: _Decide) -> None:
        if self.runner:
            return await decide(await with_code(self.runner, run), prefix)
        try:
            return await decide(run, prefix)
        except PurraError as error:
            if error.code != "config_mismatch":
                raise
            root = await Run.open(self.repository, root_id(run))
            raise _needs_target(run, await is_workflow(root)) from None

    async def _report(self, run: Run[Any], data: dict[str, Any], line: str) -> None:
        self._batch.report({"run_id": run.id, **data}, [line])
        if not self.as_json:
            head = await self.repository.head(root_id(run))
            self._needs_driver |= head.status == "running" and not head.lease_left_s


def _needs_target(run: Run[Any], of_workflow: bool) -> PurraError:
    kind = "Workflow" if of_workflow else "Agent"
    return PurraError(
        "config_mismatch",
        f"Run {run.id} has a hook that must see this text before it is stored, which takes the "
        f"{kind}'s code. Add --target module:{kind.lower()}, or --target file.py:{kind.lower()}.",
    )
