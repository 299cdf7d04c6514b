"""A parent of workers: `python -m tests.chaos.preloader RUN_ID FOLDER DB LEASE_S [TEMPORAL]`.

Like gunicorn with preload, it makes one repository and one Agent, and forks each worker from them.
Unless RUN_ID is empty, it first uses them to submit that Run. It answers the line `fork SEED` with
a pid, and `poll PID` with an exit code or `running`. When its input ends, it kills what is left.
"""

import asyncio
import os
import signal
import sys

from tests.chaos.worker import Worker


def main(run_id, *arguments):
    worker, children = Worker(*arguments), {}
    if run_id:
        asyncio.run(worker.agent.submit("Pay.", run_id=run_id, start=False))
    # Children inherit this mask, so a SIGTERM waits until their handler is installed.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    print("ready", flush=True)
    for verb, number in map(str.split, sys.stdin):
        if verb == "poll":
            pid = int(number)
            if children[pid] == "running" and (ended := os.waitpid(pid, os.WNOHANG))[0]:
                children[pid] = os.waitstatus_to_exitcode(ended[1])
            print(children[pid], flush=True)
        elif pid := os.fork():
            children[pid] = "running"
            print(pid, flush=True)
        else:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return worker.run(number)
    for pid, state in children.items():
        if state == "running":
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
