"""Lets a test see a page's next update without waiting a second for it."""

_SHORTER_PAUSES = """{
  const wait = setTimeout;
  window.setTimeout = (then, milliseconds) => wait(then, Math.min(milliseconds, 100));
}"""


async def in_a_hurry(page):
    await page.add_init_script(_SHORTER_PAUSES)
    return page
