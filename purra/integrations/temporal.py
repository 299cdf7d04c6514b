"""Lets Temporal distribute Runs among workers. The Runs are still stored in your repository."""

import asyncio
import re
from datetime import timedelta
from typing import Any

import anyio

from purra.agent import Agent
from purra.core.values import config
from purra.core.values.checks import check_count, check_name, check_type
from purra.core.values.errors import PurraError, invalid
from purra.integrations.temporal_activity import DriveActivity
from purra.integrations.temporal_dispatcher import Dispatcher
from purra.integrations.temporal_workflow import RunWorkflow
from purra.process.extras import extra
from purra.runner import Runner
from purra.workflow import Workflow

with extra("temporal"):
    from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
    from temporalio.client import Client
    from temporalio.service import RPCError, RPCStatusCode
    from temporalio.worker import Worker

__all__ = ["work"]

_ADDRESS = re.compile(r"([\w.-]+|\[[\da-fA-F:.]+\]):(?P<port>\d{1,5})", re.ASCII)
_CONNECT_S = 10.0
_GOODBYE_S = 5.0


async def work(
    agent: Agent[Any] | Workflow[Any, Any],
    client: Client | str,
    /,
    *,
    concurrency: int = 32,
    task_queue: str | None = None,
    namespace: str | None = None,
) -> None:
    """Run a worker that gets its Runs through Temporal. Use it in place of `agent.work()`.

    It needs the extra `temporal`. `client` is a Temporal `Client`, or a "HOST:PORT" to connect to
    with `namespace`. A `task_queue` must serve only one agent name on one store, and the default is
    made from those two. Raises `temporal_failed` if the server cannot be used.

    It continues until it is cancelled or `agent` is closed. It then lets writes in progress finish,
    and releases its Runs to other workers. See `docs/temporal.md`.
    """
    check_type("agent", agent, Agent | Workflow, "an Agent or a Workflow")
    check_count("concurrency", concurrency, least=1)
    if task_queue is None:
        task_queue = _default_queue(agent)
    else:
        check_name("task_queue", task_queue)
    drivers = agent._drivers
    drivers.check_open()
    client = await _connect(client, namespace)
    activity = DriveActivity(drivers, concurrency)
    worker = _worker(client, task_queue, activity, concurrency, drivers.lease_s)
    polling = asyncio.create_task(worker.run(), name="purra temporal worker")
    dispatcher = Dispatcher(drivers, agent.name, client, task_queue, activity)
    dispatching = asyncio.create_task(dispatcher.run(), name="purra dispatcher")
    try:
        await asyncio.wait([polling, dispatching], return_when=asyncio.FIRST_COMPLETED)
        if not polling.done():
            dispatching.result()
        elif error := polling.exception():
            raise _failed(error.__cause__ or error) from error
    finally:
        dispatching.cancel()
        with anyio.CancelScope(shield=True):
            leaving = asyncio.create_task(worker.shutdown())
            await activity.stop()
            # If Temporal is unreachable it cannot be told, and will miss our heartbeats instead.
            await asyncio.wait([dispatching, polling, leaving], timeout=_GOODBYE_S)
            leaving.cancel()


def _default_queue(agent: Runner[Any]) -> str:
    """A store's repr says where it is. Python's own would differ from one worker to the next."""
    kind = type(agent.repository)
    place = kind.__name__ if kind.__repr__ is object.__repr__ else repr(agent.repository)
    return f"purra-{agent.name}-{config.digest(place)[:8]}"


def _worker(
    client: Client, task_queue: str, activity: DriveActivity, concurrency: int, lease_s: float
) -> Worker:
    try:
        return Worker(
            client,
            task_queue=task_queue,
            workflows=[RunWorkflow],
            activities=[activity.drive],
            max_concurrent_activities=concurrency,
            # Histories are short. Uncached, a waiting Run holds no memory and needs no one worker.
            max_cached_workflows=0,
            max_heartbeat_throttle_interval=timedelta(seconds=lease_s / 3),
        )
    except RuntimeError as error:  # such as a second worker for one Client and task queue
        raise _failed(error) from error


async def _connect(client: Client | str, namespace: str | None) -> Client:
    if isinstance(client, Client):
        if namespace is not None:
            raise invalid("A Temporal Client has its own namespace. Leave namespace out.")
    elif not (match := _ADDRESS.fullmatch(str(client))) or not 0 < int(match["port"]) < 65536:
        # Not quoted, as it may be a URL with a key in it.
        raise invalid("Temporal's address must be HOST:PORT, such as localhost:7233.")
    elif namespace is not None:
        check_name("namespace", namespace)
    try:
        async with asyncio.timeout(_CONNECT_S):
            if not isinstance(client, Client):
                client = await Client.connect(client, namespace=namespace or "default")
            request = DescribeNamespaceRequest(namespace=client.namespace)
            await client.workflow_service.describe_namespace(request, retry=True)
    except (RPCError, RuntimeError, TimeoutError, ValueError) as error:
        if isinstance(error, RPCError) and error.status == RPCStatusCode.NOT_FOUND:
            raise invalid(f"Temporal says: {error} Create it, or name another.") from None
        if isinstance(error, RPCError) and error.status != RPCStatusCode.UNAVAILABLE:
            raise _failed(error) from error
        address = client if isinstance(client, str) else client.service_client.config.target_host
        message = f"Cannot connect to Temporal at {address}. Check the address, and that it is up."
        raise PurraError("server_unreachable", message) from error
    return client


def _failed(error: BaseException) -> PurraError:
    cause = " ".join(str(error).partition("Stack backtrace:")[0].split())
    return PurraError("temporal_failed", f"Temporal turned the worker away: {cause:.300}")
