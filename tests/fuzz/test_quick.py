import pytest

from tests.fuzz.runner import NAMES, fuzz


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
async def test_any_input_gives_a_result_or_a_coded_error(name):
    outcomes, faults = await fuzz(name, range(400))
    assert not faults, "\n".join(faults)
    assert 0 < outcomes["result"] < 400  # the damage is neither always fatal nor always harmless
