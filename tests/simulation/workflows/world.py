"""The World of a history of workflows, and the Workflow that each of its processes runs."""

from dataclasses import replace

from purra import Workflow
from tests.simulation.agents import shared_options, sub_agent
from tests.simulation.workflows import checks, releases
from tests.simulation.workflows.function import Execution
from tests.simulation.workflows.scenario import WorkflowScenario
from tests.simulation.workflows.store import WorkflowStore
from tests.simulation.world import World


class WorkflowWorld(World):
    checks, checks_meanwhile = checks.CHECKS, checks.MEANWHILE
    first_release, next_release = releases.first_release, releases.next_release
    rescue_release = releases.rescue_release

    def __init__(self, seed, eager):
        super().__init__(seed, eager)
        self.executions = []
        # How many times the function of a `flow.step` has ended.
        self.reads = 0
        for name, outline in self.scenario.outlines.items():
            self.log(f"{name} is {outline}")

    def new_scenario(self):
        return WorkflowScenario(self.random, self.seed)

    def new_store(self):
        return WorkflowStore(self)

    def build(self, repository, release):
        scenario, options = self.scenario, shared_options(self, release, [])
        tools = {it.name: it for it in options["tools"]}
        agents = [
            sub_agent(self, release, it).replace(budgets=it.budgets, on_change="adopt")
            for it in scenario.helpers
        ]

        async def follow_outline(flow, name: str) -> str:
            execution = Execution(self, flow, name, release, tools, next(iter(agents), None))
            self.executions.append(execution)
            return await execution.play()

        return Workflow(
            follow_outline,
            name="lead",
            tools=tools.values(),
            agents=agents,
            repository=repository,
            deps=self,
            hooks=self.hooks.for_lead(lambda tenant: None),
            limits=replace(options["limits"], children=scenario.most_children),
            lease_s=scenario.lease_s,
        )
