"""The confirmation, error reports and exit code of a command that acts on many items."""

from collections.abc import Iterable
from dataclasses import dataclass

from ar_cli.exits import Exit, exit_code
from ar_cli.input.keyboard import Keyboard
from ar_cli.output.console import Console
from purra import PurraError
from purra.operations.amounts import to_json


@dataclass
class Batch:
    """Counts a command's successes and errors. If it `is_single`, the first error is raised."""

    console: Console
    as_json: bool
    is_single: bool = False
    done: int = 0
    _refused: int = 0
    _exit: Exit = Exit.OK

    async def confirm(self, matches: Iterable[str], question: str, *, yes: bool) -> None:
        """Show what a filter matches. Exit, unless the answer is yes."""
        self.console.note_lines(matches)
        if yes:
            return
        keyboard = Keyboard(self.console)
        if not keyboard.is_terminal:
            message = "Nothing was changed, since there is no terminal to ask on. Add --yes."
            self.console.error("invalid_argument", message)
            raise SystemExit(Exit.USAGE)
        if not await keyboard.confirm(question):
            self.console.note("Nothing was changed.")
            raise SystemExit(Exit.FAILED)

    def report(self, data: object, lines: Iterable[str]) -> None:
        self.done += 1
        self.console.write_lines([to_json(data)] if self.as_json else lines)

    def refuse(self, run_id: str, error: PurraError) -> None:
        if self.is_single:
            raise error
        self._refused += 1
        self._exit = max(self._exit, exit_code(error))
        is_named = f"Run {run_id} " in error.message or repr(run_id) in error.message
        subject = "" if is_named else f"Run {run_id or repr(run_id)}: "
        self.console.error(error.code, subject + error.message)
        if self.as_json:
            refusal = {"code": error.code, "message": error.message}
            self.console.write_json({"run_id": run_id, "refused": refusal})

    def finish(self) -> None:
        """Sum up, and exit with the code of any error."""
        if not self.is_single:
            refused = f", {self._refused} refused" if self._refused else ""
            self.console.note(f"{self.done} done{refused}.")
        if self._exit:
            raise SystemExit(self._exit)
