"""The text that Purra itself adds to a model's conversation."""

from typing import Any

from purra.core.values import jsontext
from purra.core.values.messages import Message

PRESENT = "Say that again as your final reply, keeping every fact. Do not mention this request."
NOTHING = "(nothing)"
ASK_AGAIN = (
    Message("assistant", NOTHING),
    Message("user", "Your reply was empty. Go on with my request, and do not mention this."),
)
OUTCOME_UNKNOWN = "Stopped with its outcome unknown: it may or may not have happened."
DID_NOT_HAPPEN = "It did not happen."
NOT_RUN = "Not run: the work was stopped first."
# The results that a stop gives to calls that had no effect, or none that was known. Stored
# journals hold these very words, so a new wording must be added here, and the old one kept.
STOPPED_RESULTS = NOT_RUN, OUTCOME_UNKNOWN, DID_NOT_HAPPEN
TOOL_CHANGED = "Not run: the tool has changed since this call was made. Call again if you need to."
EXPIRED = "Not run: nobody approved this call in time."
SKIPPED = "Not run, since an earlier write of this turn failed. Call again if you still need to."
REVIEW_FAILED = "Not run: the call could not be reviewed."
NO_RESULT_IN_TIME = "No result came in time."
RESULT_WITHHELD = "[The result is withheld, since it could not be checked.]"
WOKEN_BY_MESSAGE = "[The wait was ended early, since the user has sent a message.]"
WOKEN_BY_STOP = "[The wait was ended early, since the work was stopped.]"
NO_ANSWER = "[This turn was stopped before I could answer.]"
IMAGE_LEFT_OUT = "[An image, left out because the request that held it failed.]"
FILE_LEFT_OUT = "[A file, left out because the request that held it failed.]"
MESSAGE_LEFT_OUT = "[This message is left out, because the request that held it was refused.]"
RESULT_LEFT_OUT = "[The call was made. Its result is left out, because it could not be sent.]"
ERROR_LEFT_OUT = "[The call failed. Its error is left out, because it could not be sent.]"
TURNS_LEFT_OUT = "The earlier turns are no longer available."
ERASED = "[Text from earlier in this session has been erased.]"
RESULT_ERASED = "[The call was made. Its result has been erased.]"
NOT_RECORDED = "[This prompt was not recorded.]"


def instructions(text: str | None, target_tokens: int | None, schema: dict[str, Any] | None) -> str:
    target = f"Aim for a final answer of about {target_tokens} tokens." if target_tokens else ""
    shape = schema and (
        f"Give your final answer as one JSON {_noun(schema)} and nothing else. "
        "It must fit this schema: " + jsontext.encode(schema).decode()
    )
    return "\n\n".join(str(part) for part in (text, target, shape) if part)


def repair(problem: str, schema: dict[str, Any]) -> str:
    return f"That is not valid: {problem}\nReply with the corrected JSON {_noun(schema)} alone."


def _noun(schema: dict[str, Any]) -> str:
    return str(schema["type"]) if schema.get("type") in ("object", "array") else "value"


def rejection(reason: str) -> str:
    return f"Not run: a person rejected this call. {reason}".rstrip()


def denial(reason: str) -> str:
    return f"Not run: this call is not allowed. {reason}".rstrip()


def amendment(arguments: str) -> str:
    return f"[A person changed this call's arguments to {arguments}]"


def output_refusal(reason: str) -> str:
    return f"That reply was not shown to me: {reason}\nReply again, and do not mention this."


PLAN_TOOL = "make_plan"
PLAN_TOOL_HELP = "Call this first if the task takes several steps, to have a plan made for it."
PLAN_FIRST = "Not run: a plan is being made first."
STEP_FAILED = "FAILED"
ALREADY_WROTE = "It stopped after making these changes:"


def step(goal: str, *, last: bool) -> str:
    # Most other wordings have a small model call its tool for ever: try any change on a real one.
    place = "Last step of the plan" if last else "Do only this step of the plan"
    how = "as your final reply to my request" if last else "in brief"
    return f"{place}: {goal}\nIf it fails, say {STEP_FAILED} first. Tell me what you found, {how}."


def material(text: str) -> str:
    return f"[Background material for the request that follows]\n{text}"


def write_fact(tool: str, arguments: str, result: str) -> str:
    return " ".join(f"{tool} {arguments:.200} -> {result:.200}".split())


_UNDO = "purra.undo"
UNDO_NOTED = Message("assistant", "[I have noted what was undone.]")


def undo_fact(tool: str, arguments: str, result: str, is_sure: bool) -> str:
    return f"{'Undone' if is_sure else 'Perhaps undone'}: {write_fact(tool, arguments, result)}"


def undo_turn(facts: list[str]) -> list[Message]:
    heading = "[The application has undone earlier calls, which are no longer in effect]"
    return [Message("user", "\n".join([heading, *facts]), provider_state={_UNDO: True}), UNDO_NOTED]


def is_undo_note(message: Message) -> bool:
    """It goes by a mark that gateways ignore, since any user could type the heading."""
    return bool(message.provider_state == {_UNDO: True})


def child_failure(code: str, message: str, writes: list[str]) -> str:
    done = [ALREADY_WROTE, *writes] if writes else []
    # The writes come first, so that they survive if this result is ever shortened.
    return "\n".join([*done, f"The sub-agent did not finish ({code}). {message}".rstrip()])


def retell(message: Message) -> str:
    """A message as plain text, for a model that reads the conversation from outside."""
    lines = [f"{message.role}: {message.text}"] if message.text else []
    lines += [f"assistant called {call.name} {call.arguments}" for call in message.tool_calls]
    return "\n".join(lines)
