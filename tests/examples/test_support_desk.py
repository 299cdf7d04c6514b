"""The example's own logic, on a scripted model."""

from contextlib import nullcontext
from pathlib import Path

import pytest

from examples.demo import play
from examples.shop import Shop
from examples.support_desk import support_agent
from purra.testing import ScriptedModel, call


@pytest.fixture
def shop(tmp_path: Path) -> Shop:
    return Shop(tmp_path / "shop.db")


async def result_of(shop: Shop, tool: str, *, approved: bool = True, **arguments: str) -> str:
    model = ScriptedModel([[call(tool, **arguments)], "Answer."])
    result = await support_agent(model, shop).invoke("Help", approver=lambda _: approved)
    return next(message.text for message in result.messages if message.role == "tool")


async def test_the_agent_searches_the_policies(shop: Shop) -> None:
    assert "30 days" in await result_of(shop, "search_policies", query="returning things")


@pytest.mark.parametrize(
    "query",
    ['"warranty', "NOT warranty", "nothing:warranty", "NEAR(warranty", "-warranty*", "warranty\0'"],
)
async def test_search_syntax_in_a_query_is_only_text(shop: Shop, query: str) -> None:
    assert [found.id for found in await shop.retrieve(query, scope=None, limit=5)] == ["warranty"]


@pytest.mark.parametrize("query", ["", "*", '""', "_", "\ud800", "warr*"])
async def test_a_query_with_no_known_word_finds_nothing(shop: Shop, query: str) -> None:
    assert await shop.retrieve(query, scope=None, limit=5) == []


async def test_a_rejected_refund_pays_nothing(shop: Shop) -> None:
    await result_of(shop, "refund_order", approved=False, order_id="A1001")
    assert shop.refunds() == []


async def test_an_unknown_order_is_not_refunded(shop: Shop) -> None:
    assert "no order Z9" in await result_of(shop, "refund_order", order_id="Z9")
    assert shop.refunds() == []


async def test_the_ledger_would_show_a_repeated_refund(shop: Shop) -> None:
    for _ in range(2):
        await result_of(shop, "refund_order", order_id="A1001")
    assert shop.refunds() == [("A1001", 4200), ("A1001", 4200)]


class ClaimsToRefund(ScriptedModel, nullcontext):
    def __init__(self):
        super().__init__(lambda _: "I have refunded it.")
        self.enter_result = self


async def test_the_demo_counts_the_ledger_and_not_the_models_word(
    tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    await play(ClaimsToRefund, tmp_path)
    assert capsys.readouterr().out.endswith("\nRefunds in the ledger: 0\n")


class AsksToRefund(ScriptedModel, nullcontext):
    def __init__(self):
        super().__init__(lambda _: [call("refund_order", order_id="A1001")])
        self.enter_result = self


async def test_saying_no_in_the_demo_pays_nothing(
    tmp_path: Path, capsys: pytest.CaptureFixture[str], monkeypatch: pytest.MonkeyPatch
) -> None:
    async def no() -> bool:
        return False

    monkeypatch.setattr("examples.demo.approves", no)
    await play(AsksToRefund, tmp_path)
    assert capsys.readouterr().out.endswith("\nRefunds in the ledger: 0\n")
