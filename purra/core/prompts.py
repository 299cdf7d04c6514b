"""The words that Purra itself says to a model."""

from purra.core import jsontext

PRESENT = "Say that again as your final reply, keeping every fact. Do not mention this request."
OUTCOME_UNKNOWN = "Stopped with its outcome unknown: it may or may not have happened."
DID_NOT_HAPPEN = "It did not happen."
NOT_RUN = "Not run: the work was stopped first."
NO_ANSWER = "[This turn was stopped before I could answer.]"


def instructions(text: str | None, target_tokens: int | None, schema: object) -> str:
    target = f"Aim for a final answer of about {target_tokens} tokens." if target_tokens else ""
    shape = schema and (
        "Give your final answer as one JSON object and nothing else. It must fit this schema: "
        + jsontext.encode(schema).decode()
    )
    return "\n\n".join(str(part) for part in (text, target, shape) if part)


def repair(problem: str) -> str:
    return f"That is not valid: {problem}\nReply with the corrected JSON object alone."


def rejection(reason: str) -> str:
    return f"Not run: a person rejected this call. {reason}".rstrip()
