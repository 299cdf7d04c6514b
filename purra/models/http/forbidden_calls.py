"""Keeps a tool call from becoming the answer, on a server that ignores a `tool_choice` of none.

Ollama returns such a call as usual. llama.cpp only stops parsing calls, so their markup is text.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from purra.core.values.errors import ModelError
from purra.core.values.messages import ToolCall
from purra.core.values.model import Finish, ReplyPart, TextDelta
from purra.models.http.parser import ReplyParser

# How the chat templates of open models begin a call, in lower case.
_TAGS = (
    *("<tool_call", "<toolcall", "<|tool_call", "<minimax:tool_call", "<seed:tool_call"),
    *("<function=", "<function_call", "<start_function_call", "<|python_tag|>"),
    *("[tool_calls]", "functools[", "```tool_", "<|channel|>commentary", "<|start_action|>"),
    *("<\uff5ctool", "<\uff5cdsml"),
)


class CallScreen:
    """Wraps the parser of a reply that may call no tool, though the request had some.

    Text that may be the start of a call is held back. If it is one, the reply has no text, and the
    engine uses the draft. A call that follows other text fails the attempt, if `can_drop_tools`.
    """

    def __init__(
        self,
        parser: ReplyParser,
        tool_names: Sequence[str],
        on_call: Callable[[], None],
        *,
        can_drop_tools: bool,
    ) -> None:
        self._parser, self._names = parser, tool_names
        self._on_call, self._can_drop_tools = on_call, can_drop_tools
        # Llama writes a call as bare JSON.
        bare = [f'{{"name":"{name.lower()}"' for name in tool_names]
        self._openings = (*_TAGS, *bare, *(f"[{it}" for it in bare))
        self._longest = max(map(len, self._openings))
        self._text: list[str] = []
        self._start = ""  # without white space
        self._is_holding = True

    @property
    def ended(self) -> bool:
        return self._parser.ended

    @property
    def complete(self) -> bool:
        return self._parser.complete

    @property
    def has_output(self) -> bool:
        return self._parser.has_output

    def feed(self, event: str, data: str) -> Sequence[ReplyPart]:
        return self._screen(self._parser.feed(event, data))

    def finish(self) -> Sequence[ReplyPart]:
        *parts, finish = self._screen(self._parser.finish())
        assert isinstance(finish, Finish)
        text = "".join(self._text)
        has_markup = self._start.startswith(_TAGS) or self._has_written_call(text)
        if has_markup or any(isinstance(part, ToolCall) for part in parts):
            self._on_call()
            if self._is_holding:
                return [*parts, replace(finish, reason="stop", provider_state=None)]
            if self._can_drop_tools:
                message = "The model called a tool, though the request forbade that. Try again."
                raise ModelError("provider_error", message, retryable=True)
        return [TextDelta(text), *parts, finish] if self._is_holding and text else [*parts, finish]

    def _screen(self, parts: Sequence[ReplyPart]) -> list[ReplyPart]:
        passed: list[ReplyPart] = []
        for part in parts:
            if isinstance(part, TextDelta):
                self._text.append(part.text)
            if not (self._is_holding and isinstance(part, TextDelta)):
                passed.append(part)
                continue
            start = self._start = (self._start + "".join(part.text.lower().split()))[
                : self._longest
            ]
            if not any(start.startswith(it) or it.startswith(start) for it in self._openings):
                self._is_holding = False
                passed.append(TextDelta("".join(self._text)))
        return passed

    def _has_written_call(self, text: str) -> bool:
        """Whether the text calls one of the tools. An answer may mention the markup."""
        names, tags = ("|".join(map(re.escape, words)) for words in (self._names, _TAGS))
        tagged = rf"(?<!`)({tags}).{{0,100}}?(?<![\w-])({names})(?![\w-])"
        bare = rf'\A\s*+\[?\s*+\{{\s*"name":\s*"({names})",\s*"(arguments|parameters)"'
        return re.search(f"{tagged}|{bare}", text, re.IGNORECASE | re.DOTALL) is not None
