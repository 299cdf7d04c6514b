import shutil
from contextlib import AsyncExitStack

import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.components import unavailable
from tests.inspector.support import PATIENCE_S, Desk
from tests.servers import OFFLINE_CHROMIUM


@pytest_asyncio.fixture(scope="package", loop_scope="session")
async def browser():
    if not (path := shutil.which("chromium")):
        unavailable("Chromium is not installed; on Debian, run `apt-get install chromium`")
    expect.set_options(timeout=PATIENCE_S * 1000)
    async with async_playwright() as playwright:
        chromium = await playwright.chromium.launch(
            executable_path=path, args=[*OFFLINE_CHROMIUM, "--disable-gpu"]
        )
        yield chromium
        await chromium.close()


@pytest_asyncio.fixture(scope="package", loop_scope="session")
async def window(browser):
    """A window costs far more than a tab, so the tests share one, which a blank tab keeps open."""
    async with await browser.new_context(viewport={"width": 1200, "height": 900}) as context:
        context.set_default_timeout(PATIENCE_S * 1000)
        await context.new_page()
        yield context


@pytest_asyncio.fixture(loop_scope="session")
async def desk(tmp_path):
    async with AsyncExitStack() as stack:
        yield Desk(tmp_path / "runs.db", stack)


@pytest_asyncio.fixture(loop_scope="session")
async def page(window, desk):
    """A page with no cookies. The test fails if a script throws, or breaks the security policy.

    `page.context.new_page()` gives another tab, which is watched too. Both are closed before the
    servers stop.
    """
    faults = []

    def note(message):
        # Chromium also logs each refusal and each lost connection, which the tests bring about.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    def note_exception(error):
        faults.append(str(error.error))

    window.on("console", note)
    window.on("weberror", note_exception)
    yield await window.new_page()
    for tab in window.pages[1:]:
        await tab.close()
    await window.clear_cookies()
    window.remove_listener("console", note)
    window.remove_listener("weberror", note_exception)
    assert not faults
