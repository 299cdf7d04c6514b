"""The agent loop's own state."""

from typing import Any

from msgspec import Struct, field

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.machine.state import Program, RunState
from purra.core.values import jsontext, prompts, tokens
from purra.core.values.config import ToolEntry
from purra.core.values.messages import Message
from purra.core.values.model import ModelCapabilities, ToolSpec
from purra.core.values.plans import PlanStep


class Counted(Struct, kw_only=True, gc=False):
    """A provider's count of a request that held the first so many `messages` of the window."""

    tokens: int
    messages: int
    # A digest of the instructions, the tools and the output schema that went with them.
    preamble: str


class Window(Struct, gc=False):
    """The messages for the next request, after the instructions, and an estimate of their size."""

    messages: list[Message]
    tokens: int
    # How many of them are the session's stored history. None if they replace all of that.
    inherited: int | None
    was_compacted: bool = False
    # How far the provider's last count was above our estimate.
    undercount: int = 0
    # By the name of each model, its last count. They are kept only for calls that have a bound.
    counted: dict[str, Counted] = field(default_factory=dict)
    # What a compaction must keep word for word: the "request", "material", "step" and "steer".
    pinned: dict[str, Message] = field(default_factory=dict)
    # The request's size when it was last compacted.
    compacted_at: int = 0
    # Whether it was compacted because the provider refused it as too long. That is tried once.
    overflowed: bool = False
    # The index of the model that the compaction in flight is making room for.
    compacting_for: int = 0
    # Whether the Run has turned to a later model since the last compaction.
    is_new_model: bool = False
    # The refusal that forced a compaction, until that is over. It is the error if that fails.
    refusal: private.ModelFailed | None = None

    def uncount_from(self, index: int) -> None:
        """The messages from here on have changed. A count still bounds those before them."""
        for counted in self.counted.values():
            counted.messages = min(counted.messages, index)


class Planning(Struct, gc=False):
    """Where a Run stands with its plan."""

    # Why the planner must be asked next, if it must.
    wanted: public.PlanningReason | None
    # What was wrong with its last plan, and how many in a row have been invalid.
    problem: str | None = None
    repairs: int = 0
    # The step that failed, if a new plan is wanted for that reason, and how many have failed.
    failed: PlanStep | None = None
    replans: int = 0
    # Whether a new plan is wanted because a message has come.
    is_steered: bool = False
    done: list[PlanStep] = field(default_factory=list)
    todo: list[PlanStep] = field(default_factory=list)

    # The current step, and whether it has succeeded, once the model has reported on it.
    step: PlanStep | None = None
    succeeded: bool | None = None
    # Whether every tool call of the step's last turn failed. Then the step fails too.
    last_calls_failed: bool = False


class Answer(Struct, gc=False):
    """Where a Run stands with its answer."""

    # A reply that is not yet the answer: it is still to be presented, or to be repaired.
    draft: private.ModelCompleted | None = None
    # How many drafts have been invalid or refused by `on_output`, and whether this was refused.
    repairs: int = 0
    is_refused: bool = False
    # The JSON of the typed output, if the reply that gives it has other text too.
    extracted: str | None = None
    # The last reply, if it was blank and nothing has been done about that yet.
    blank: private.ModelCompleted | None = None
    is_asking_again: bool = False
    times_asked_again: int = 0
    # The model call whose public text was not the answer after all.
    to_retract: int | None = None
    is_final: bool = False
    # Whether `on_output` has passed it.
    is_checked: bool = False
    # The model call that gave the final answer, whether that streamed it, and whether it has yet to
    # be shown. That is so after `on_output`, and in a retry, whose readers have not seen it.
    attempt: int = 0
    was_shown: bool = False
    is_unshown: bool = False

    def follow_up(self, schema: dict[str, Any] | None) -> tuple[Message, ...]:
        """The messages that ask the model to present or repair the draft, or to try again."""
        if (draft := self.draft) is None:
            return prompts.ASK_AGAIN if self.is_asking_again else ()
        ask = prompts.repair(draft.invalid, schema or {}) if draft.invalid else prompts.PRESENT
        if self.is_refused:
            ask = prompts.output_refusal(draft.invalid or "")
        return Message("assistant", draft.text or prompts.NOTHING), Message("user", ask)


class Tries(Struct, gc=False):
    """A model call that has failed, and has not yet succeeded. The times are Unix times."""

    first_failed_at: float
    last_failed_at: float
    # Its pauses that used up a retry, those that did not, and its sleeps.
    retries: int = 0
    free_retries: int = 0
    sleeps: int = 0
    # Of the retryable failures since the last of those, the one that allows the soonest retry.
    retryable_failure: private.ModelFailed | None = None
    # The indexes of the models that it has really been sent to.
    sent_to: set[int] = field(default_factory=set)


class LoopState(Program, kw_only=True):
    """The data of `AgentLoop`. It is apart from the methods, so that the features can import it."""

    window: Window
    instructions: tuple[Message, ...] = ()
    # The digest of the session's history that its last model call had.
    history_digest: str = ""

    # The tools that the Run may use at all, and those that it may call now. A step allows fewer.
    granted_tools: dict[str, ToolEntry] = field(default_factory=dict)
    offered_tools: dict[str, ToolEntry] = field(default_factory=dict)
    tool_specs: tuple[ToolSpec, ...] = ()
    # The estimated size of the instructions and of `tool_specs`.
    fixed_tokens: int = 0
    # How many of this turn's tool calls have no result yet.
    unanswered: int = 0

    # Whether one more model call, with no tools, rewrites the draft as the answer.
    presents: bool = False
    answer: Answer = field(default_factory=Answer)

    # The last model call's failure, until something has been done about it.
    failure: private.ModelFailed | None = None
    tries: Tries | None = None
    # Which model of a `Fallback` gets the next call.
    model_index: int = 0
    # Whether that call has already waited for its turn at the gateway.
    has_turn: bool = False
    # A quota's refusal of that call, until something has been done about it, and how many in a row.
    no_room: private.QuotaRefused | None = None
    times_refused: int = 0

    has_checked_input: bool = False
    has_gathered: bool = False
    has_planner: bool = False
    plan: Planning | None = None
    # The replies to the current host activity's model tasks, by the digest of each request.
    task_replies: dict[str, str] = field(default_factory=dict)

    def add_message(self, message: Message) -> None:
        self.messages.append(message)
        self.window.messages.append(message)
        self.window.tokens += tokens.of_message(message)

    def remove_last_message(self) -> None:
        self.messages.pop()
        self.window.tokens -= tokens.of_message(self.window.messages.pop())
        self.window.uncount_from(len(self.window.messages))

    def add_reply(self, reply: private.ModelCompleted) -> None:
        self.add_message(Message("assistant", reply.text, provider_state=reply.provider_state))

    def offer(self, tools: dict[str, ToolEntry]) -> None:
        """Set the tools that the model is shown, and may call."""
        self.offered_tools = tools
        specs = tuple(ToolSpec(it.name, it.description, it.parameters) for it in tools.values())
        tool_tokens = len(jsontext.encode(specs)) // tokens.BYTES_PER_TOKEN
        self.tool_specs = specs
        self.fixed_tokens = tokens.of_messages(self.instructions) + tool_tokens

    @property
    def may_plan(self) -> bool:
        """Whether it has a planner that it has not used yet."""
        return self.has_planner and self.plan is None

    @property
    def on_last_step(self) -> bool:
        """Whether a reply with no tool calls would be the answer, or its draft."""
        return self.plan is None or not self.plan.todo


AgentRunState = RunState[LoopState]


def current_model(run: AgentRunState) -> ModelCapabilities:
    """The model whose limits apply now. What a Run may send at all is in `run.agent.model`."""
    return run.agent.model_at(run.program.model_index)


def current_schema(run: AgentRunState) -> dict[str, Any] | None:
    """The output schema that goes with the loop's own next request."""
    return run.agent.output_schema if run.program.on_last_step else None
