"""What has been public stays as it is."""

import pytest

from tests import surface

pytestmark = pytest.mark.xdist_group("surface")  # so that only one worker scans the source


@pytest.fixture(scope="module")
def present():
    return surface.present()


def test_nothing_public_is_removed_or_changed(present):
    lost = "\n".join(sorted(surface.lost(present, surface.recorded())))
    assert not lost, f"Users rely on these, so bring them back:\n{lost}"


def test_each_addition_is_recorded(present):
    new = "\n".join(sorted(present - surface.recorded()))
    assert not new, f"Make these private, or keep them for good: python -m tests.surface\n{new}"


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        ("ar runs x requires #0, --db VALUE", "ar runs x requires --db VALUE"),
        ("ar runs x #1 = None", "ar runs x #0... = None"),
        ("ar runs x --status VALUE = None", "ar runs x --status VALUE... = None"),
    ],
)
def test_a_command_may_take_more_but_never_less(narrow, wide):
    assert surface.lost({wide}, {narrow}) == set()
    assert surface.lost({narrow}, {wide}) == {wide}
    assert surface.lost({wide.replace(" x ", " y ")}, {narrow}) == {narrow}
