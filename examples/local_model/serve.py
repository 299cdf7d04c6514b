"""Serve a GGUF model with llama.cpp on a free loopback port, until standard input ends.

Usage: python serve.py MODEL.gguf
"""

import os
import sys
import threading
from pathlib import Path

import xllamacpp

TEMPLATE = Path(__file__).with_name("tools.jinja")


def start(model: Path) -> xllamacpp.Server:
    """Start the server in background threads; it stops when garbage-collected."""
    params = xllamacpp.CommonParams()
    params.model.path = str(model)
    params.model_alias = {"smollm2"}
    params.hostnames = ["127.0.0.1"]
    params.port = 0
    params.use_jinja = True
    params.chat_template = TEMPLATE.read_text(encoding="utf-8")
    params.n_ctx = 8192
    params.n_parallel = 1  # concurrent requests queue
    params.n_predict = 512  # a small model can ramble
    params.sampling.temp = 0.0
    # Its threads spin while they wait for each other, so on busy cores two are slower than one.
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = 1
    params.ui = False
    params.verbosity = 1  # errors only
    return xllamacpp.Server(params)


def exit_with_parent() -> None:
    # The kernel closes the parent's end of the pipe however it dies, SIGKILL included.
    while os.read(0, 4096):
        pass
    os._exit(0)  # nothing to save


def main(model: str) -> None:
    watcher = threading.Thread(target=exit_with_parent, daemon=True)
    watcher.start()
    server = start(Path(model))
    print(f"{server.listening_address}/v1", flush=True)
    watcher.join()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
