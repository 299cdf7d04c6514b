"""Two host activities that guard a conversation: `on_output`, and a sub-agent's `on_input`.

A root Run's input is checked before it is stored, and so needs no activity.
"""

from msgspec.structs import replace

from purra.core.journal import private_events as private
from purra.core.journal.public_events import Payload
from purra.core.machine.agent_loop import answers, host_activities
from purra.core.machine.agent_loop.state import AgentRunState
from purra.core.machine.state import Changes, Tree
from purra.core.values import jsontext, tokens

# Decisions


def check_input(run: AgentRunState) -> list[Payload]:
    loop = run.program
    is_new = not loop.has_checked_input and len(loop.messages) == len(run.request.input)
    is_new_child = run.call_id and is_new
    return [private.InputChecking()] if is_new_child and "on_input" in run.agent.hooks else []


def check_output(run: AgentRunState) -> list[Payload]:
    return [private.OutputChecking()] if answers.is_unchecked(run) else []


# Changes


def _input_checked(tree: Tree, run: AgentRunState, event: private.InputChecked) -> None:
    host_activities.settle(tree, run)
    loop = run.program
    loop.has_checked_input = True
    if event.messages is not None:
        run.request = replace(run.request, input=event.messages)
        loop.messages, loop.window.messages = list(event.messages), list(event.messages)
        loop.window.tokens, loop.window.counted = tokens.of_messages(event.messages), {}
        for message in event.messages:
            if message.role == "user":
                loop.window.pinned["request"] = message


def _output_checking(tree: Tree, run: AgentRunState, event: private.OutputChecking) -> None:
    host_activities.announce(tree, run, event)
    answer = run.program.answer
    if answer.blank:  # it stands, or else the draft does
        reply, answer.blank = answer.draft or answer.blank, None
        answers.accept(run, reply, reply.text)


def _output_checked(tree: Tree, run: AgentRunState, event: private.OutputChecked) -> None:
    host_activities.settle(tree, run)
    loop, answer, text = run.program, run.program.answer, event.text
    if text is not None:  # the conversation must not keep what the hook took out
        loop.remove_last_message()
        output = text if run.agent.output_schema is None else jsontext.decode(text)
        answers.accept(run, private.ModelCompleted(answer.attempt, text), output)
    answer.is_checked = True
    # It may have streamed under an Agent that had no such hook.
    if answer.was_shown and not answer.is_unshown:
        answer.to_retract = answer.attempt
    answer.is_unshown = answers.is_public_text(run)


def _output_refused(tree: Tree, run: AgentRunState, event: private.OutputRefused) -> None:
    host_activities.settle(tree, run)
    loop, former = run.program, run.program.answer
    draft = private.ModelCompleted(former.attempt, loop.messages[-1].text, invalid=event.reason)
    answers.withdraw(loop)
    loop.answer.draft, loop.answer.is_refused = draft, True
    loop.answer.repairs = former.repairs + 1


CHANGES: Changes = {
    private.InputChecking: host_activities.announce,
    private.InputChecked: _input_checked,
    private.OutputChecking: _output_checking,
    private.OutputChecked: _output_checked,
    private.OutputRefused: _output_refused,
}
