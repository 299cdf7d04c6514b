import pytest

from tests.chaos.quotas import QuotaTrial

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
async def test_no_quota_is_passed_or_left_reserved_through_kills(tmp_path, request, store):
    db = request.getfixturevalue("postgres_dsn") if store == "postgres" else tmp_path / "runs.db"
    trial = QuotaTrial(tmp_path, str(db), runs=60, workers=2, skip=True, most_calls=20)
    figures, faults = await trial.run()
    assert not any(faults.values()), faults
    hits = "Runs stopped by the cap", "sleeps for a new minute", "dead attempts that were billed"
    assert all(figures[name] for name in ("Runs completed", *hits)), figures
