"""`ar undo`: shows the plan, asks, drives the undo, and says how it came out."""

import asyncio
from dataclasses import dataclass
from typing import Any

from ar_cli.actions.stores import open_runner, require_store
from ar_cli.exits import Exit, exit_for_status
from ar_cli.input.keyboard import Keyboard
from ar_cli.input.signals import cancel_on_interrupt, run_loop
from ar_cli.input.user import login_name
from ar_cli.output import undo_view
from ar_cli.output.console import Console
from purra.operations import undoing
from purra.operations.deciding import filtered_calls
from purra.operations.loading import load_runner
from purra.operations.lookup import find_root, find_run, location_of
from purra.operations.undoing import UndoState
from purra.operations.wording import count
from purra.runner import Runner


def undo_run(
    console: Console,
    target: str,
    run_id: str,
    *,
    db: str | None,
    yes: bool,
    by: str | None,
    as_json: bool,
) -> Exit:
    runner = load_runner(target)
    require_store(runner, db)

    async def undo() -> Exit:
        async with open_runner(runner, db, create=False) as stored:
            root = await find_root(stored.repository, run_id, verb="Undo")
            state = await undoing.read_state(stored, root)
            return await _Undo(stored, target, console, yes, by or login_name(), as_json).run(state)

    return run_loop(undo())


@dataclass
class _Undo:
    runner: Runner[Any]
    target: str
    console: Console
    yes: bool
    by: str | None
    as_json: bool

    async def run(self, state: UndoState) -> Exit:
        keyboard = Keyboard(self.console)
        while state.snapshot is None and state.to_undo:
            self._list_writes(state)
            if self.yes:
                return await self._drive(state)
            if not keyboard.is_terminal:
                message = "Nothing was undone, since there is no terminal to ask on. Add --yes."
                self.console.error("invalid_argument", message)
                return self._leave_as_planned(state, Exit.USAGE)
            if not await keyboard.confirm(f"Undo {count(len(state.to_undo), 'write')}?"):
                self.console.note("Nothing was undone.")
                return self._leave_as_planned(state, Exit.FAILED)
            # The answer may have taken a long time, and is good only for what was shown.
            shown, state = state, await undoing.read_state(self.runner, state.target)
            if state == shown:
                return await self._drive(state)
            self.console.note("That plan has changed meanwhile.")
        if self.yes and state.snapshot and not state.snapshot.ended:
            return await self._drive(state)
        return await self._report(state, is_new=False)

    async def _drive(self, state: UndoState) -> Exit:
        notice, is_interrupted = "Handing the undo back. Ctrl-C again quits at once.", False
        with cancel_on_interrupt(lambda: self.console.note(notice)):
            try:
                await undoing.drive(self.runner, state, self.by)
            except asyncio.CancelledError:
                is_interrupted = True
        after = await undoing.read_state(self.runner, state.target)
        code = await self._report(after, is_new=state.snapshot is None)
        return Exit.INTERRUPTED if is_interrupted else code

    async def _report(self, state: UndoState, *, is_new: bool) -> Exit:
        snapshot, console = state.snapshot, self.console
        console.write_line(undo_view.as_json(state) if self.as_json else undo_view.outcome(state))
        # After a plan that has been shown and carried out, the lists would tell nothing new.
        if not is_new or (snapshot and state.to_undo):
            self._list_writes(state)
        if snapshot is None:
            return Exit.OK
        repository = self.runner.repository
        filtered = await filtered_calls(await find_run(repository, snapshot.run_id))
        console.note_lines(
            undo_view.next_step_lines(snapshot, self.target, location_of(repository), filtered)
        )
        return exit_for_status(snapshot.status)

    def _leave_as_planned(self, state: UndoState, code: Exit) -> Exit:
        if self.as_json:
            self.console.write_line(undo_view.as_json(state))
        return code

    def _list_writes(self, state: UndoState) -> None:
        self.console.note_lines(undo_view.write_lists(state))
