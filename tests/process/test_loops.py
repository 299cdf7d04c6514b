"""Cleaning up when an event loop shuts down."""

import asyncio
import gc
import threading

from purra.process.loops import ShutdownHook


class Resource:
    """Takes several turns of the loop to close."""

    def __init__(self):
        self.closings = 0
        self.closed = asyncio.Event()

    async def aclose(self):
        for _ in range(5):
            await asyncio.sleep(0)
        self.closings += 1
        self.closed.set()


def test_the_cleanup_runs_at_shutdown_and_not_before():
    resource = Resource()

    async def main():
        hook = ShutdownHook(resource.aclose)
        await asyncio.sleep(0)
        assert resource.closings == 0
        return hook

    hook = asyncio.run(main())
    hook.run_soon()
    assert resource.closings == 1


def test_a_cancelled_hook_does_nothing():
    resource = Resource()

    async def main():
        hook = ShutdownHook(resource.aclose)
        hook.cancel()
        hook.run_soon()
        return hook

    asyncio.run(main())
    assert resource.closings == 0


def test_another_thread_can_run_the_cleanup_early():
    resource = Resource()

    async def main():
        hook = ShutdownHook(resource.aclose)
        threading.Thread(target=hook.run_soon).start()
        await resource.closed.wait()
        return hook

    asyncio.run(main())
    assert resource.closings == 1


def test_an_early_cleanup_that_the_shutdown_cancels_is_run_again():
    resource = Resource()

    async def main():
        ShutdownHook(resource.aclose).run_soon()
        gc.collect()

    asyncio.run(main())
    assert resource.closings == 1
