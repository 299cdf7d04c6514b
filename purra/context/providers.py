"""Context providers: the host's functions that give a Run background material."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from purra.core.values import tokens
from purra.core.values.checks import check_count, check_type
from purra.process import callbacks
from purra.process.callbacks import MaybeAsync


@dataclass(frozen=True, slots=True, kw_only=True)
class ContextRequest:
    """The argument of a context provider.

    `input` is the text of the latest user message. `max_tokens` is the room that earlier providers
    have left, and longer text is truncated.
    """

    input: str
    run_id: str
    session: str | None
    scope: Any
    deps: Any
    max_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Context:
    """Says what background material a Run is given, and whether long conversations are compacted.

    Each of the `providers` returns text for the model, or None. They are called in order, once for
    each Run, and share `max_tokens`. A conversation that outgrows the model's context window is
    shortened; with `compact=False` the Run fails instead. See `docs/context.md`.
    """

    providers: Sequence[Callable[[ContextRequest], MaybeAsync[str | None]]] = ()
    max_tokens: int = 2000
    compact: bool = True

    def __post_init__(self) -> None:
        check_count("Context.max_tokens", self.max_tokens, least=1)
        check_type("Context.compact", self.compact, bool, "True or False")
        check_type("Context.providers", self.providers, Sequence, "a list of functions")
        for provider in self.providers:
            check_type("Each of Context.providers", provider, Callable, "a function")


async def gather(context: Context, request: ContextRequest) -> str:
    material = ""
    for provider in context.providers:
        if (left := context.max_tokens - tokens.of_text(material)) <= 0:
            break
        own = replace(request, max_tokens=left, scope=deepcopy(request.scope))
        text = await callbacks.call(provider, own)
        check_type("What a context provider returns", text, str | None, "a string or None")
        if text:
            material = tokens.cut(f"{material}\n\n{text}" if material else text, context.max_tokens)
    return material
