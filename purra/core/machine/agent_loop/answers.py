"""How a reply with no tool calls becomes the answer: presented, repaired, or asked for again."""

import re
from typing import Any

from purra.core.journal import private_events as private
from purra.core.journal import public_events as public
from purra.core.journal.public_events import Payload
from purra.core.machine import spending
from purra.core.machine.agent_loop import model_budget
from purra.core.machine.agent_loop.state import AgentRunState, Answer, LoopState
from purra.core.machine.state import Changes, Tree
from purra.core.values import extraction, jsontext, prompts
from purra.core.values.model import Purpose

# Decisions


def ask_again(run: AgentRunState) -> list[Payload]:
    """Ask for another reply after a blank one, if the limits allow and there is no draft."""
    answer = run.program.answer
    if answer.draft or answer.times_asked_again >= run.agent.limits.repairs:
        return []
    is_short = spending.stop_if_short(run, model_budget.needed_to_finish(run, prompts.ASK_AGAIN))
    return [] if is_short else [private.AnswerRequested()]


def conclude(run: AgentRunState) -> list[Payload]:
    """Complete the Run if it has its answer. A blank one is taken only as a last resort."""
    answer = run.program.answer
    if answer.is_final:
        output = run.program.output
        again = [public.OutputDelta(output, answer.attempt)] if answer.is_unshown else []
        return retract(run) or [*again, *_complete(run, output)]
    if answer.blank is None:
        return []
    if draft := answer.draft:  # the presentation was blank
        shown = public.OutputDelta(draft.text, draft.attempt)
        return retract(run) or [shown, *_complete(run, draft.text)]
    return _complete(run, answer.blank.text)


def is_unchecked(run: AgentRunState) -> bool:
    """Whether it has an answer that has still to pass `on_output`."""
    answer = run.program.answer
    has_answer = answer.is_final or answer.blank is not None
    return has_answer and not answer.is_checked and "on_output" in run.agent.hooks


def is_public_text(run: AgentRunState) -> bool:
    return run.agent.presentation != "none" and run.agent.output_schema is None


def _complete(run: AgentRunState, output: Any) -> list[Payload]:
    final = public.OutputFinal(output, private=run.agent.presentation == "none")
    return [final, public.RunCompleted(run.usage)]


def stop_if_past_repair(run: AgentRunState) -> list[Payload]:
    answer = run.program.answer
    if answer.repairs <= run.agent.limits.repairs:
        return []
    assert answer.draft is not None
    remedy = "Look at why on_output refused it" if answer.is_refused else "Simplify the type"
    message = (
        f"The model gave no valid output in {answer.repairs} tries. {remedy}, or raise "
        "Limits(repairs=...)."
    )
    detail = "" if run.agent.presentation == "none" else f"The last fault: {answer.draft.invalid}"
    return [private.RunStopping("invalid_output", message, detail=detail)]


def retract(run: AgentRunState) -> list[Payload]:
    attempt = run.program.answer.to_retract
    return [] if attempt is None else [public.OutputRetracted(attempt)]


# Changes


def take(
    run: AgentRunState, reply: private.ModelCompleted, purpose: Purpose, *, was_shown: bool
) -> None:
    """Take a reply as the answer, or as its draft."""
    answer, schema = run.program.answer, run.agent.output_schema
    answer.was_shown = was_shown
    if reply.invalid:
        answer.draft, answer.is_refused = reply, False
        answer.repairs += 1
    elif schema is not None:
        accept(run, reply, jsontext.decode(answer.extracted or _json_in(reply.text, schema)))
    elif extraction.is_blank(reply.text):
        hold_blank(run, reply, was_shown=was_shown)
    elif purpose == "work" and run.program.presents:
        answer.draft = reply
    else:
        accept(run, reply, reply.text)


def hold_blank(run: AgentRunState, reply: private.ModelCompleted, *, was_shown: bool) -> None:
    """Keep it out of the conversation, until the next event says whether it stands."""
    run.program.answer.blank = reply
    if was_shown:
        run.program.answer.to_retract = reply.attempt


def accept(run: AgentRunState, reply: private.ModelCompleted, output: Any) -> None:
    loop = run.program
    loop.add_reply(reply)
    loop.output, loop.answer.is_final, loop.answer.attempt = output, True, reply.attempt


def withdraw(loop: LoopState) -> None:
    """Drop a draft, or an answer that has not been given as final, and retract any of its text."""
    answer, to_retract = loop.answer, loop.answer.to_retract
    if answer.is_final:
        loop.remove_last_message()
        if answer.was_shown and not answer.is_unshown:
            to_retract = answer.attempt
    loop.answer, loop.output = Answer(to_retract=to_retract), None


def _json_in(text: str, schema: dict[str, Any]) -> str:
    """The JSON of a reply that has no `answer.extracted`.

    That is all of it, except in a journal of format 1, whose Run keeps the reading that it had.
    """
    if schema.get("type") != "object":
        return text.strip()
    fenced = re.search(r"(?ms)^```\w*+\s(.*?)^```", text)
    if fenced and fenced[1].lstrip().startswith("{"):
        text = fenced[1]
    return text[text.find("{") : text.rfind("}") + 1]


def _extracted(tree: Tree, run: AgentRunState, event: private.AnswerExtracted) -> None:
    run.program.answer.extracted = event.text


def _requested(tree: Tree, run: AgentRunState, event: private.AnswerRequested) -> None:
    answer = run.program.answer
    answer.blank, answer.is_asking_again = None, True
    answer.times_asked_again += 1
    if run.program.plan:
        run.program.plan.succeeded = None  # the step stays open


def _final(tree: Tree, run: AgentRunState, event: public.OutputFinal) -> None:
    """After a blank reply, only this event says which text became the answer."""
    answer = run.program.answer
    if blank := answer.blank:
        draft = answer.draft
        accept(run, draft if draft and draft.text == event.output else blank, event.output)


def _retracted(tree: Tree, run: AgentRunState, event: public.OutputRetracted) -> None:
    run.program.answer.to_retract = None


CHANGES: Changes = {
    private.AnswerExtracted: _extracted,
    private.AnswerRequested: _requested,
    public.OutputFinal: _final,
    public.OutputRetracted: _retracted,
}
