"""Amounts of money in the app's replies and events."""

import re

from purra import Price
from purra.testing import ScriptedModel
from tests.support import agent_of
from tests.web.service import frames, submit


async def test_a_small_cost_has_no_exponent(serve):
    service = await serve(agent_of(ScriptedModel(["Done."], price=Price("0.002", "0.002"))))
    run_id = await submit(service.ada, "Hi")
    last_event = (await frames(service.ada, run_id))[-1].data
    for text in last_event, (await service.ada.get(f"/runs/{run_id}")).text:
        assert re.search(r'"cost": ?"0\.000000\d+"', text), text
