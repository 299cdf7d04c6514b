"""The subcommands of `ar runs` that decide for a Run, or steer it. None of them drives it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ar_cli.input.signals import run_loop
from ar_cli.input.user import login_name
from ar_cli.output.console import Console
from ar_cli.output.pending import pending_call_text
from purra import Happened, NotHappened, PurraError, Run, RunRepository
from purra.core.values import jsontext
from purra.operations.deciding import has_message, read_arguments, with_code
from purra.operations.loading import load_runner
from purra.operations.lookup import find_call, find_run, is_workflow, root_id, undo_target
from purra.repositories import open_repository
from purra.runner import Runner


def decide_on_store(
    console: Console,
    action: Callable[["Decisions"], Awaitable[None]],
    *,
    db: str,
    run_id: str,
    target: str | None,
    by: str | None,
    as_json: bool,
) -> None:
    """Open the store at `db`, which must exist, and make one decision for a Run in it."""
    runner = None if target is None else load_runner(target)

    async def act() -> None:
        async with open_repository(db, create=False) as repository:
            run = await _find(repository, run_id, runner)
            try:
                await action(Decisions(repository, run, by or login_name(), console, as_json))
            except PurraError as error:
                if error.code == "config_mismatch" and runner is None:
                    root = await Run.open(repository, root_id(run))
                    raise _needs_target(run, await is_workflow(root)) from None
                raise

    run_loop(act())


async def _find(repository: RunRepository, prefix: str, runner: Runner[Any] | None) -> Run[Any]:
    run = await find_run(repository, prefix)
    return run if runner is None else await with_code(runner, run)


def _needs_target(run: Run[Any], of_workflow: bool) -> PurraError:
    kind = "Workflow" if of_workflow else "Agent"
    return PurraError(
        "config_mismatch",
        f"Run {run.id} has a hook that must see this text before it is stored, which takes the "
        f"{kind}'s code. Add --target module:{kind.lower()}, or --target file.py:{kind.lower()}.",
    )


@dataclass
class Decisions:
    """One method for each subcommand. A call's id may be a unique prefix, or left out."""

    repository: RunRepository
    run: Run[Any]
    by: str | None
    console: Console
    as_json: bool

    async def approve(self, prefix: str | None, arguments: str | None) -> None:
        amended = None if arguments is None else read_arguments("--arguments", arguments)
        call_id, tool, asked = await find_call(self.run, prefix, kind="approval")
        await self.run.approve(call_id, arguments=amended, by=self.by)
        await self._report_call("approved", call_id, tool, asked if amended is None else amended)

    async def reject(self, prefix: str | None, reason: str) -> None:
        call = await find_call(self.run, prefix, kind="approval")
        await self.run.reject(call[0], reason, by=self.by)
        await self._report_call("rejected", *call)

    async def answer(self, prefix: str | None, value: str) -> None:
        call = await find_call(self.run, prefix, kind="input")
        await self.run.answer(call[0], value, by=self.by)
        await self._report_call("answered", *call)

    async def resolve(self, prefix: str | None, result: str | None, error: str | None) -> None:
        call = await find_call(self.run, prefix, kind="external")
        await self.run.resolve(call[0], result, error=error, by=self.by)
        await self._report_call("resolved", *call)

    async def reconcile(self, prefix: str | None, result: str | None) -> None:
        call = await find_call(self.run, prefix, kind="uncertain")
        outcome = NotHappened() if result is None else Happened(result)
        await self.run.reconcile(call[0], outcome, by=self.by)
        await self._report_call("reconciled", *call)

    async def steer(self, message: str, key: str | None) -> None:
        run = self.run
        repeated = key is not None and await has_message(run, key)
        await run.steer(message, key=key, by=self.by)
        line = f"Steered Run {run.id}."
        if repeated:
            line = f"Run {run.id} has had a message with that key, so nothing was added."
        await self._report({"decision": "steered", "key": key, "repeated": repeated}, line)
        if not (repeated or self.as_json) and (await run.snapshot()).status == "waiting":
            self.console.note("The Run reads the message once its pending items are decided.")

    async def _report_call(self, verb: str, call_id: str, tool: str, arguments: object) -> None:
        data = {"decision": verb, "call_id": call_id, "tool": tool, "arguments": arguments}
        what = "the undo of call" if await undo_target(self.run) else "call"
        line = f"{verb.capitalize()} {what} {call_id} of Run {self.run.id}"
        await self._report(data, f"{line}: {pending_call_text(call_id, tool, arguments)}")

    async def _report(self, data: dict[str, Any], line: str) -> None:
        if self.as_json:
            self.console.write_line(jsontext.encode({"run_id": self.run.id, **data}).decode())
            return
        self.console.write_line(line)
        head = await self.repository.head(root_id(self.run))
        if head.status == "running" and not head.lease_left_s:
            self.console.note("The Run goes on under `ar worker` or `ar resume`.")
