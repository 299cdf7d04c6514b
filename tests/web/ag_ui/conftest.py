from functools import partial

import pytest

from tests.web.ag_ui.tabs import Tab, running_node


@pytest.fixture(scope="session")
def node():
    with running_node() as node:
        yield node


@pytest.fixture
def tab(node):
    return partial(Tab, node)
