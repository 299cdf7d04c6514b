"""A pytest plugin that marks the slow tests, and orders and groups tests for pytest-xdist.

With `--dist loadgroup`, xdist gives each group to one worker, before any other test. It then hands
out the rest one at a time, in order, to whichever worker is free.
"""

import gc

import pytest

_REAL_COMPONENTS = {"browser", "local_model", "postgres", "temporal_server"}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from scanning, again and again, all that collection imports."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # `-m` and xdist read the marks in this same hook
def pytest_collection_modifyitems(config, items):
    for item in items:
        if _needs_a_real_component(item):
            item.add_marker(pytest.mark.slow)
        if "local_model" in item.fixturenames:
            # On one worker, they start one server, share its prompt cache and never queue for it.
            item.add_marker(pytest.mark.xdist_group("local_model"))
    if hasattr(config, "workerinput"):
        # Short tests come last, so that the workers finish together.
        items.sort(key=lambda item: item.get_closest_marker("slow") is None)


def _needs_a_real_component(item):
    if _REAL_COMPONENTS.intersection(item.fixturenames):
        return True
    # A fixture that has a parameter for each store asks for PostgreSQL only once it runs.
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(isinstance(it, str) and it.startswith("postgres") for it in parameters)
