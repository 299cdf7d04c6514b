"""`ask_user`: the model asks a question, and the Run waits for `run.answer`."""

from typing import Any, ParamSpec

from msgspec.structs import replace

from purra.core.values.config import ToolEntry
from purra.tools.function import FunctionTool

P = ParamSpec("P")


class _Question(FunctionTool[P, Any]):
    def _entry(self) -> ToolEntry:
        return replace(super()._entry(), policy="input")


def _signature(question: str) -> Any:
    """Ask the user a question and wait for the answer, when you cannot go on without it."""


ask_user = _Question(_signature, name="ask_user", policy="read")
"""A tool that lets the model ask the user a question. Add it to an Agent's `tools`.

The Run then waits, with a `Pending` item of the kind "input" whose `arguments["question"]` is the
question. Reply with `Run.answer`. `invoke` and `stream` cannot wait, and fail with
`input_required`.
"""
