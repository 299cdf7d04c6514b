import shutil
from contextlib import AsyncExitStack

import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.components import unavailable
from tests.inspector.support import PATIENCE_S, Desk

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest_asyncio.fixture(scope="package", loop_scope="session")
async def browser():
    if not (path := shutil.which("chromium")):
        unavailable("Chromium is not installed; on Debian, run `apt-get install chromium`")
    expect.set_options(timeout=PATIENCE_S * 1000)
    async with async_playwright() as playwright:
        chromium = await playwright.chromium.launch(executable_path=path, args=_OFFLINE)
        yield chromium
        await chromium.close()


@pytest_asyncio.fixture(loop_scope="session")
async def desk(tmp_path):
    async with AsyncExitStack() as stack:
        yield Desk(tmp_path / "runs.db", stack)


@pytest_asyncio.fixture(loop_scope="session")
async def page(browser, desk):
    """A page with no cookies. The test fails if a script throws, or breaks the security policy.

    `page.context.new_page()` gives another tab, which is watched too. Both are closed before the
    servers stop.
    """
    faults = []

    def note(message):
        # Chromium also logs each refusal and each lost connection, which the tests bring about.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    context = await browser.new_context(viewport={"width": 1200, "height": 900})
    context.set_default_timeout(PATIENCE_S * 1000)
    context.on("console", note)
    context.on("weberror", lambda error: faults.append(str(error.error)))
    yield await context.new_page()
    await context.close()
    assert not faults
