"""What passes between the engine and a gateway."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from purra.core.values.checks import check_type
from purra.core.values.errors import ModelError
from purra.core.values.limits import Limits
from purra.core.values.messages import Message, ToolCall
from purra.core.values.prices import Price

Purpose = Literal["work", "presentation", "planning", "compaction"]
FinishReason = Literal["stop", "tool_calls", "length", "refusal"]

_DEFAULT_LIMITS = Limits()


@dataclass(frozen=True, slots=True)
class ModelCapabilities:
    """Describes a gateway's model: its name, its sizes in tokens, and the features it supports.

    - `context_window` and `max_generation_tokens` are None if they are unknown.
    - `reports_usage` says that replies come with token counts, which token and cost budgets need.
    - `structured_output` says that the provider accepts a JSON Schema for the reply.
    - `provider` and `server`, which is a host and a port, appear in traces.
    - `price="auto"` looks the price up by `provider`, `server` and `model`.
    """

    model: str
    _: KW_ONLY
    context_window: int | None = None
    max_generation_tokens: int | None = None
    tools: bool = True
    streaming: bool = True
    reports_usage: bool = True
    structured_output: bool = False
    images: bool = False
    provider: str | None = None
    files: bool = False
    server: tuple[str, int] | None = field(default=None, compare=False)
    price: Price | Literal["auto"] | None = None

    def __post_init__(self) -> None:
        if self.price != "auto":
            check_type("price", self.price, Price | None, "a Price(input, output), or 'auto'")


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool as it is described to the model. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ModelRequest:
    """One call to a model, as a gateway receives it.

    - `messages` begins with the instructions, if there are any, under the role "system".
    - `max_generation_tokens` is the limit to send, and to confirm in `Finish`.
    - `result_capacity_target_tokens` is the size of answer to aim for. It is not a limit.
    - `output_schema` is the JSON Schema that the reply should fit.
    - `purpose` tells ordinary "work" from the calls that write the final answer, a plan or a
      summary.
    - `withheld_tools` were offered earlier, and must not be called now. A gateway may ignore them,
      or send them with tool use forbidden, to keep the provider's prompt cache.
    """

    messages: Sequence[Message]
    _: KW_ONLY
    tools: Sequence[ToolSpec] = ()
    max_generation_tokens: int | None = None
    result_capacity_target_tokens: int | None = None
    output_schema: dict[str, Any] | None = None
    purpose: Purpose = "work"
    limits: Limits = _DEFAULT_LIMITS
    withheld_tools: Sequence[ToolSpec] = ()


@dataclass(frozen=True, slots=True)
class TextDelta:
    """A piece of the reply's text, which a gateway yields as it arrives."""

    text: str


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    """A piece of the model's reasoning, which a gateway yields. It appears in no public event."""

    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """The token counts of one model call. A count that the provider did not report is None.

    `generation_tokens` is the output, including reasoning. `input_tokens` includes the tokens that
    were read from the provider's cache, and those written to it.
    """

    input_tokens: int
    generation_tokens: int
    reasoning_tokens: int | None = None
    cached_input_tokens: int | None = None
    cache_write_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Finish:
    """The last item that a gateway yields for a reply. It says why the model stopped.

    `applied_max_generation_tokens` confirms the limit that was really sent: the request's, or a
    lower one. If the request has a limit and this is higher or None, the Run fails with
    `limit_not_applied`. `provider_state` comes back on this reply's `Message` in later requests.
    """

    reason: FinishReason
    _: KW_ONLY
    usage: Usage | None = None
    applied_max_generation_tokens: int | None = None
    provider_state: Any = None


def is_outage(code: str, retryable: bool) -> bool:
    """Whether an error says that the model is unavailable, and not that the request is at fault."""
    return retryable or code in ("quota_exceeded", "model_not_found")


class WindowFull(ModelError):
    """The context window filled up during a reply. `finish` has the usage, which must be paid."""

    def __init__(self, finish: Finish) -> None:
        super().__init__(
            "context_exceeded",
            "The model's context window filled up before its reply was complete. Send less, or "
            "use a model with a larger context window.",
        )
        self.finish = finish


ReplyPart = TextDelta | ReasoningDelta | ToolCall | Finish
