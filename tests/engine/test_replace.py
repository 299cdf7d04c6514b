"""`Agent.replace` on a subclass."""

from purra import Agent, Budgets
from purra.testing import ScriptedModel


class TenantAgent(Agent):
    def __init__(self, tenant):
        super().__init__(ScriptedModel(["Done."]), budgets=Budgets(None))
        self.tenant = tenant

    async def submit(self, input, **options):
        return await super().submit(input, labels={"tenant": self.tenant}, **options)


async def test_a_copy_keeps_the_overrides_and_attributes_of_a_subclass():
    async with TenantAgent("ada") as agent, agent.replace(name="other") as other:
        await (await other.submit("Go.")).result()
        [info] = await agent.repository.list_runs()
        assert (info.agent, info.labels, agent.name) == ("other", {"tenant": "ada"}, "agent")
