import time
from datetime import UTC, datetime

import pytest

from purra.process import clock
from tests.durability.conftest import _location, repository  # noqa: F401 (fixtures)


@pytest.fixture
def new_month(monkeypatch):
    """Runs see a month that has just begun, so that no hour, day or month ends during a test."""
    year = time.gmtime().tm_year + 1
    start = datetime(year, 2, 1, tzinfo=UTC)
    monkeypatch.setattr(clock, "ahead_s", start.timestamp() - time.time())
    return start
