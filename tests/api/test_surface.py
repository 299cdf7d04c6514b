"""What has been public stays as it is."""

import pytest

from tests import surface

pytestmark = pytest.mark.xdist_group("surface")  # so that only one worker scans the source


@pytest.fixture(scope="module")
def present():
    return surface.present()


def test_nothing_public_is_removed_or_changed(present):
    lost = "\n".join(sorted(surface.recorded() - present))
    assert not lost, f"Users rely on these, so bring them back:\n{lost}"


def test_each_addition_is_recorded(present):
    new = "\n".join(sorted(present - surface.recorded()))
    assert not new, f"Make these private, or keep them for good: python -m tests.surface\n{new}"
