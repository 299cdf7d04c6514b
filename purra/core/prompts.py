"""The words that Purra itself says to a model."""

PRESENT = "Say that again as your final reply, keeping every fact. Do not mention this request."
OUTCOME_UNKNOWN = "Stopped with its outcome unknown: it may or may not have happened."
DID_NOT_HAPPEN = "It did not happen."
NOT_RUN = "Not run: the work was stopped first."
NO_ANSWER = "[This turn was stopped before I could answer.]"


def instructions(text: str | None, target_tokens: int | None) -> str:
    target = target_tokens and f"Aim for a final answer of about {target_tokens} tokens."
    return "\n\n".join(part for part in (text, target) if part)


def rejection(reason: str) -> str:
    return f"Not run: a person rejected this call. {reason}".rstrip()
