import pytest

from tests.fuzz.journals import samples
from tests.fuzz.runner import NAMES, fuzz


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
async def test_any_input_gives_a_result_or_a_coded_error(name):
    outcomes, faults = await fuzz(name, range(400))
    assert not faults, "\n".join(faults)
    assert 0 < outcomes["result"] < 400  # the damage is neither always fatal nor always harmless


@pytest.mark.slow
async def test_the_journals_to_damage_have_the_events_of_each_feature():
    runs = await samples()
    events = [event for _, commits in runs for batch, _ in commits for event in batch[2]]
    kinds = {event.get("event", event)["kind"] for event in events if isinstance(event, dict)}
    wanted = {
        "run": "blocked unblocked reconfigured sleeping woken inherited continued retried "
        "guarded scheduled queued admitted rewound forked undoing undone",
        "model": "paused resumed switched deferred admitted",
        "tool": "deferred resolved delivered sleeping woken reviewing reviewed filtering",
        "approval": "amended expired",
        "setup": "started completed failed resumed",
        "input": "checking checked",
        "output": "checking checked refused",
        "pending": "notifying notified",
        "message": "received stored read",
        "step": "interrupted result",
        "workflow": "unloaded resumed paused advanced returned raised",
        "child": "reopened",
        "quota": "refused",
    }
    assert not {f"{of}.{it}" for of, names in wanted.items() for it in names.split()} - kinds
