"""How quickly `ar` starts, and whether `ar exec` grows with its stream.

python -m benchmarks.cli [PAYLOADS]

The first run installs LangGraph in an environment of its own, under .cache/.
"""

import os
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from statistics import median

from benchmarks.environments import python_with

AR = Path(sysconfig.get_path("scripts"), "ar")
PAYLOAD = b"x" * 199
URN = "sn:cn:yrk:default:function:0@agents@shop:latest"
# A child's peak memory starts from that of its parent, so the parent must be a small one.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""


def seconds(*command: str | Path) -> float:
    start = time.perf_counter()
    environment = os.environ | {"LANGSMITH_TRACING": "false"}
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
    return time.perf_counter() - start


def start_up() -> bool:
    # `import langgraph` alone loads nothing: it is a namespace.
    theirs = python_with("langgraph"), "-c", "from langgraph.graph import StateGraph"
    rounds = [(seconds(AR, "--version"), seconds(*theirs)) for _ in range(8)][1:]
    ours_s, theirs_s = map(median, zip(*rounds, strict=True))
    print(f"ar --version: {ours_s * 1e3:.0f} ms; importing LangGraph: {theirs_s * 1e3:.0f} ms")
    return ours_s < theirs_s / 5


def peak_mib(payloads: int) -> float:
    """The peak memory of `ar exec`, with a server that sends as fast as it can."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        command = [AR, "exec", "--agent", URN, "--server", address, "--args", "{}"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with (
            subprocess.Popen([sys.executable, "-c", MEASURE, *command], **pipes) as ar,
            subprocess.Popen(["wc", "-c"], stdin=ar.stdout, stdout=subprocess.PIPE) as count,
            server.accept()[0] as connection,
        ):
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            for _ in range(payloads):
                connection.sendall(b"data: %s\n\n" % PAYLOAD)
            connection.sendall(b"data: [DONE]\n\n")
            assert int(count.stdout.read()) == payloads * (len(PAYLOAD) + 1)
            return int(ar.stderr.read()) / (2**20 if sys.platform == "darwin" else 2**10)


def memory(payloads: int) -> bool:
    short, long = peak_mib(payloads), peak_mib(10 * payloads)
    print(f"ar exec: {short:.1f} MiB for {payloads} payloads; {long:.1f} MiB for ten times as many")
    return long < 1.05 * short


if __name__ == "__main__":
    met = [start_up(), memory(int(sys.argv[1]) if sys.argv[1:] else 50_000)]
    sys.exit(0 if all(met) else "A target was missed.")
