"""Draws docs/ui.png, the README's picture of a Run's page: `python -m tests.inspector.picture`.

The page uses the fonts Inter and JetBrains Mono if they are installed, as they were for this.
"""

import asyncio
import shutil
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from playwright.async_api import async_playwright

from tests.inspector import samples
from tests.inspector.support import Server
from tests.servers import OFFLINE_CHROMIUM

_PICTURE = Path(__file__).parents[2] / "docs/ui.png"


async def main():
    async with AsyncExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "runs.db")
        await samples.fill(path)
        await (server := Server(str(path))).start()
        stack.push_async_callback(server.stop)
        chromium = (await stack.enter_async_context(async_playwright())).chromium
        browser = await chromium.launch(
            executable_path=shutil.which("chromium"), args=OFFLINE_CHROMIUM
        )
        page = await browser.new_page(
            viewport={"width": 1100, "height": 600}, device_scale_factor=1.5
        )
        await server.open(page, "/run?id=ticket-4711")
        # The temporary folder's name would only distract.
        await page.locator(".store").evaluate("it => it.textContent = 'runs.db'")
        await page.screenshot(path=_PICTURE, full_page=True)


if __name__ == "__main__":
    asyncio.run(main())
