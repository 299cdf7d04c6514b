"""The agent loop, as a program: how it begins, and the order in which it asks for work.

`advance` makes these checks, and the first that applies wins.

1. It does one thing at a time. While a model call or a host activity is in flight it waits, unless
   that host activity is itself waiting for a model task.
2. Open tool calls come first, since providers refuse a request that lacks any of their results.
   It then waits for any notification about them, so that the Run cannot end in the middle of one.
3. If the last model call failed, it turns to another model, pauses, sleeps or gives up. If a
   quota had no room for it, it sleeps or gives up. Nothing else starts during a pause or a sleep.
4. A model task gets its model call at once. What follows is for the loop's own calls only, and a
   compaction must not start another compaction.
5. It completes the conversation: a sub-agent's checked task, the material that goes before the
   request, and then any unread messages. Those withdraw an answer, so that is checked only after.
6. It prepares the next request. It stops if the output is past repair. It retracts public text
   before any other work keeps the reader waiting. It compacts before planning, since the planner
   reads the conversation.
7. It calls the model, if the budget and the context window allow that.
"""

from typing import ClassVar

from purra.core.journal.private_events import RunRequest
from purra.core.journal.public_events import Payload
from purra.core.machine import lineage, tool_calls
from purra.core.machine.agent_loop import (
    answers,
    configuration,
    context,
    guards,
    host_activities,
    input_bound,
    model_budget,
    model_calls,
    planning,
    provider_states,
    replies,
    retries,
    sessions,
    steering,
)
from purra.core.machine.agent_loop.host_activities import HOST_ACTIVITY, MODEL_TASK
from purra.core.machine.agent_loop.model_calls import MODEL_CALL
from purra.core.machine.agent_loop.state import AgentRunState, LoopState, Planning, Window
from purra.core.machine.state import Changes, History, Tree
from purra.core.values import tokens
from purra.core.values.budgets import Allowance
from purra.core.values.config import AgentSpec
from purra.core.values.messages import Message


class AgentLoop(LoopState):
    changes: ClassVar[Changes] = {
        **model_calls.CHANGES,
        **retries.CHANGES,
        **replies.CHANGES,
        **answers.CHANGES,
        **host_activities.CHANGES,
        **context.CHANGES,
        **planning.CHANGES,
        **steering.CHANGES,
        **guards.CHANGES,
    }

    @classmethod
    def begin(
        cls, tree: Tree, agent: AgentSpec, request: RunRequest, history: History
    ) -> "AgentLoop":
        if "setup" in agent.hooks:  # which has yet to say whose states may be sent
            earlier = list(history.messages)
        else:
            earlier = provider_states.for_agent(history.messages, agent)
        inherited = None if history.rebuilt else len(earlier)
        loop = cls(
            window=Window(earlier, tokens.of_messages(earlier), inherited),
            plan=Planning("start") if request.planning_mode == "planned" else None,
        )
        if request.budgets.max_cost is not None or "setup" in agent.hooks:  # which may give quotas
            loop.window.counted = input_bound.inherited_counts(history.messages)
        configuration.equip(loop, agent, request)
        for message in provider_states.for_agent(request.input, agent):
            loop.add_message(message)
            if message.role == "user":
                loop.window.pinned["request"] = message
        tree.echo_ids.update(call.id for it in loop.window.messages for call in it.tool_calls)
        return loop

    def conclude(self, tree: Tree, run: AgentRunState) -> list[Payload]:
        is_blank = self.answer.blank and not run.unread
        if is_blank and (events := answers.ask_again(run)):  # before it ends a step
            return events
        if self.plan and (events := planning.close_step(self.plan)):
            return events
        if run.unread or (run.agent.hooks and answers.is_unchecked(run)):
            return []
        return answers.conclude(run)

    def advance(self, tree: Tree, run: AgentRunState, may_write: bool) -> list[Payload]:
        has_task = MODEL_TASK in run.activities
        if MODEL_CALL in run.activities or (HOST_ACTIVITY in run.activities and not has_task):  # 1
            return []
        if run.calls:  # 2
            return planning.refuse_until_planned(run) or tool_calls.advance(tree, run, may_write)
        if run.activities and not has_task:
            return []
        if self.failure:  # 3
            return model_calls.after_failure(tree, run, self.failure)
        if self.no_room and (events := model_calls.after_refusal(tree, run, self.no_room)):
            return events
        if (self.tries or self.times_refused) and retries.is_waiting(tree, run):
            return []
        if has_task:  # 4
            return model_calls.start(tree, run)
        return (
            guards.check_input(run)  # 5
            or context.gather(run)
            or steering.read(run)
            or guards.check_output(run)
            or answers.stop_if_past_repair(run)  # 6
            or answers.retract(run)
            or context.compact(run)
            or planning.open_step(run)
            or model_calls.start(tree, run)  # 7
        )

    def reconfigure(self, tree: Tree, run: AgentRunState, former: AgentSpec) -> None:
        configuration.reconfigure(tree, run, former)

    def reset_for_retry(self, run: AgentRunState) -> None:
        self.failure, self.tries, self.model_index = None, None, 0
        self.no_room, self.times_refused, self.history_digest = None, 0, ""
        self.answer.repairs, self.answer.times_asked_again, self.answer.to_retract = 0, 0, None
        self.window.compacted_at, self.window.overflowed, self.window.refusal = 0, False, None
        self.window.compacting_for = 0
        self.answer.is_unshown = self.answer.is_final and answers.is_public_text(run)
        if self.plan:
            self.plan.repairs = self.plan.replans = 0

    def needed_to_finish(self, run: AgentRunState) -> Allowance:
        return model_budget.needed_to_finish(run)

    def transcript(self, tree: Tree) -> tuple[list[Message], bool]:
        if lineage.has_no_turn(tree):
            return sessions.NO_TURN, False
        # `inherited` is None after a compaction or a rebuilt history. That takes the whole window.
        messages = sessions.transcript(tree, self, self.window.messages[self.window.inherited :])
        if self.window.counted and tree.status == "completed" and messages[-1].role == "assistant":
            messages[-1] = input_bound.with_counts(messages[-1], self.window)
        if not sessions.was_input_refused(tree, self):
            return messages, self.window.inherited is None
        # None of the window is kept, but a fork has rewound its session all the same.
        return ([*tree.history.messages, *messages], True) if tree.rewound else (messages, False)
