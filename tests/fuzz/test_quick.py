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
async def test_the_journals_to_damage_have_deploys_outages_and_retries():
    runs = await samples()
    kinds = {event["kind"] for _, commits in runs for batch, _ in commits for event in batch[2]}
    of_runs = "blocked unblocked reconfigured sleeping woken inherited continued retried"
    of_models = "paused resumed switched deferred admitted"
    assert kinds >= {f"run.{it}" for it in of_runs.split()}
    assert kinds >= {f"model.{it}" for it in of_models.split()}
