"""Reads a chat's next message, and obeys the commands that every chat has."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from ar_cli.output.console import Console

_COMMANDS = {"/help": "show this", "/exit, /quit, Ctrl-D": "leave"}


@dataclass
class ChatInput:
    """`commands` maps the chat's own commands to their descriptions, for `/help`."""

    read_line: Callable[[str], Awaitable[str | None]]
    prompt: str
    console: Console
    commands: Mapping[str, str]

    async def next_message(self) -> str | None:
        """None when the user leaves."""
        while (line := await self.read_line(self.prompt)) is not None:
            match line.strip():
                case "/exit" | "/quit":
                    break
                case "/help":
                    self._show_help()
                case "":
                    pass
                case _:
                    return line
        return None

    def _show_help(self) -> None:
        self.console.note("Each line is a message, except for these:")
        commands = {**self.commands, **_COMMANDS}
        width = max(map(len, commands))
        for command, effect in commands.items():
            self.console.note(f"  {command:{width}}  {effect}")
