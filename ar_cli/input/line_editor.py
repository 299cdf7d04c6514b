"""Line editing and history. The history is kept in memory, and the prompt goes to stderr."""

import os
import sys

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.output.vt100 import Vt100_Output


class LineEditor:
    def __init__(self) -> None:
        self._output = Vt100_Output.from_pty(sys.stderr, os.environ.get("TERM"))
        # Cursor position requests only help menus, and stall on a terminal that does not answer.
        self._output.enable_cpr = False
        with create_app_session(output=self._output):
            self._session: PromptSession[str] = PromptSession()

    async def read_line(self, prompt: str) -> str | None:
        """The next line, or None at the end of input. Ctrl-C returns an empty line."""
        try:
            with create_app_session(output=self._output):
                return await self._session.prompt_async(prompt, handle_sigint=False)
        except KeyboardInterrupt:
            return ""
        except EOFError:
            return None
