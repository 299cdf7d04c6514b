"""`ar exec`: calls a deployed function once, or chats with it."""

import asyncio
import os
import shlex
import uuid
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from ar_cli.exits import Exit, as_usage_error, report_error
from ar_cli.input.chat import ChatInput
from ar_cli.input.keyboard import Keyboard
from ar_cli.input.piped import read_file, read_stdin
from ar_cli.input.signals import cancel_on_interrupt
from ar_cli.output import next_steps
from ar_cli.output.console import Console
from ar_cli.output.pending import approval_lines
from ar_cli.output.progress import Progress
from ar_cli.output.reply_view import PayloadView, ReplyView
from purra import PurraError
from purra.core.values import jsontext
from purra.core.values.errors import invalid
from purra.faas import FaasClient, FaasError
from purra.faas.outcomes import Outcome
from purra.operations.text_input import decode_text
from purra.operations.time_texts import seconds_until

_PROMPT = "yrar> "
_CHAT_COMMANDS = {
    "/approve [CALL_ID] [JSON]": "let the waiting call run, with these arguments if any",
    "/reject [REASON]": "refuse it",
    "/resolve CALL_ID [--error] TEXT": "give a call the outside result that it waits for",
    "/steer TEXT": "add a message to a Run that has not ended",
    "/wait": "follow the Run again, or show its answer",
    "/cancel": "cancel the Run",
    "Ctrl-C": "stop listening, while the function may run on",
}
# After an expiry the Run goes on without the call, and this asks for its answer.
_WAIT: dict[str, object] = {"decision": "wait"}


def read_body(console: Console, args: str, most: int) -> bytes:
    """The bytes that `--args` gives: its own, a file's after `@`, or stdin's for `-`."""
    with as_usage_error(console):
        is_inline = args != "-" and not args.startswith("@")
        if is_inline:
            what, data = "--args", os.fsencode(args)
        elif args in ("-", "@-"):
            what, data = "The piped body", read_stdin(console, most)
        else:
            what, data = f"The body in {args[1:]}", read_file(args[1:], most)
        if len(data) > most:
            message = f"{what} is past the limit --max-args-bytes ({most}). Send less, or raise it."
            raise PurraError("limit_exceeded", message)
        text = args if is_inline else decode_text(data, what)
        try:
            jsontext.decode(text)
        except ValueError as error:
            raise invalid(f"{what} is not valid JSON: {error}.") from None
        return data if is_inline else text.encode()


@dataclass
class FunctionCaller:
    """Invokes one function, prints its replies, and says on stderr what became of each request."""

    client: FaasClient
    name: str
    console: Console
    _: KW_ONLY
    server: str
    style: Literal["text", "raw", "json"]
    strict: bool
    session_ctx: str | None
    session_id: str | None
    session_ttl: int
    concurrency: int

    def __post_init__(self) -> None:
        self._progress = Progress(self.console)
        self._urn = self.name
        self._outcome: Outcome | None = None  # that of the last call

    def call_once(self, body: bytes) -> Exit:
        code = asyncio.run(self._find_and_call(body))
        if self._outcome:
            self.console.note_lines(next_steps.outcome_lines(self._outcome))
        return self._leave(code)

    def chat(self) -> Exit:
        self.session_ctx = self.session_ctx or f"ar-{uuid.uuid4().hex}"
        return self._leave(asyncio.run(self._chat(Keyboard(self.console))))

    def _leave(self, code: Exit) -> Exit:
        """Say how to continue an unfinished Run, and return the command's exit code."""
        if not (self._outcome and self._outcome.is_unfinished):
            return code
        self.console.note_lines(next_steps.command_lines(self._outcome, self._command()))
        return Exit.WAITING if self.strict and code is Exit.OK else code

    def _command(self) -> str:
        """The start of a shell command that reaches the same session."""
        # A URL with an @ may hold a password.
        server = '"$PURRA_SERVER"' if "@" in self.server else shlex.quote(self.server)
        options = ["--session-ctx", self.session_ctx] if self.session_ctx else []
        if self.session_id:
            options += ["--session-id", self.session_id, "--session-ttl", str(self.session_ttl)]
            options += ["--concurrency", str(self.concurrency)]
        return f"ar exec --server {server} {shlex.join(['--agent', self.name, *options])}"

    async def _find_and_call(self, body: bytes) -> Exit:
        self._urn = await self.client.find_urn(self.name)
        return await self._call(body, self._new_view())

    async def _chat(self, keyboard: Keyboard) -> Exit:
        self._urn = await self.client.find_urn(self.name)  # once, and before anything is typed
        read_line = keyboard.read_line
        if keyboard.is_terminal:
            from ar_cli.input.line_editor import LineEditor

            read_line = LineEditor().read_line
            self.console.note(
                f"Session context {self.session_ctx}. /exit or Ctrl-D leaves. /help says more."
            )
        worst = Exit.OK
        chat = ChatInput(read_line, _PROMPT, self.console, _CHAT_COMMANDS)
        while (line := await chat.next_message()) is not None:
            with cancel_on_interrupt():
                try:
                    worst = max(worst, await self._turn(line, keyboard))
                except asyncio.CancelledError:
                    if not keyboard.is_terminal:
                        return Exit.INTERRUPTED
                    self.console.note("")
                    self.console.note("Stopped listening. The function may still be running.")
        return worst

    async def _turn(self, line: str, keyboard: Keyboard) -> Exit:
        """Send a message, and then a decision for each approval that it leads to."""
        body: dict[str, object] = {"message": line}
        asked: set[str] = set()  # ask only once, as a function may refuse the decision
        while True:
            view = self._new_view()
            code = await self._call(body, view)
            chat_view = view if isinstance(view, ReplyView) else None
            if chat_view and "call_id" in body and chat_view.error_code == "approval_expired":
                body = _WAIT
                continue
            if (outcome := self._outcome) is None:
                return code
            item = next((it for it in outcome.approvals if it["call_id"] not in asked), None)
            decision = None
            if item and chat_view and keyboard.is_terminal:
                asked.add(item["call_id"])
                if not chat_view.saw_events:  # the notice then says that the message was not taken
                    self.console.note_lines(next_steps.notice_lines(outcome))
                decision = await self._ask_approval(item, keyboard)
            if decision is None:
                self.console.note_lines(next_steps.outcome_lines(outcome))
                if outcome.is_unfinished and not outcome.notice:  # a notice would say what to send
                    self.console.note(next_steps.chat_hint(outcome))
                return code
            body = decision

    async def _ask_approval(
        self, item: dict[str, Any], keyboard: Keyboard
    ) -> dict[str, object] | None:
        """The body to send next. None if the approval is left open."""
        note, expires_at = next_steps.details_of(item)
        self.console.note_lines(approval_lines(item["tool"], item["arguments"], note, expires_at))
        within_s = seconds_until(expires_at) if expires_at else None
        try:
            approved = await keyboard.confirm(f"Approve {item['tool']}?", within_s=within_s)
        except TimeoutError:
            self.console.note("The approval has expired, which rejects the call.")
            return _WAIT
        if approved is None:
            return None
        return {"decision": "approve" if approved else "reject", "call_id": item["call_id"]}

    async def _call(
        self, body: Mapping[str, object] | bytes, view: ReplyView | PayloadView
    ) -> Exit:
        self._outcome = None
        payloads = self.client.invoke(
            self._urn,
            body,
            session_ctx=self.session_ctx,
            session_id=self.session_id,
            session_ttl=self.session_ttl,
            concurrency=self.concurrency,
        )
        try:
            async with aclosing(payloads):
                async for payload in payloads:
                    view.show(payload)
        except PurraError as error:
            if error.code == "invalid_argument":  # every later call would fail the same way
                raise
            self.console.end_line()
            if isinstance(error, FaasError) and view.has_reported(error.message):
                return Exit.FAILED
            return report_error(self.console, error)
        finally:
            self.console.end_line()
            self.console.unpin()
        self._outcome = outcome = view.outcome
        return Exit.FAILED if self.strict and outcome and outcome.fails(body) else Exit.OK

    def _new_view(self) -> ReplyView | PayloadView:
        if self.style == "text":
            return ReplyView(self.console, self._progress)
        return PayloadView(self.console, as_json=self.style == "json")
