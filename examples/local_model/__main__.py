"""`python -m examples.local_model` prints the model's base URL and serves until Ctrl-C."""

import argparse
import signal
import sys
from contextlib import suppress

from examples.local_model import LocalModelError, install, serve


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.local_model", description=__doc__)
    parser.add_argument("--install", action="store_true", help="only download what is missing")
    if parser.parse_args().install:
        install()
        return
    with serve() as url, suppress(KeyboardInterrupt):
        print(url, flush=True)
        signal.pause()


try:
    main()
except LocalModelError as error:
    sys.exit(str(error))
except KeyboardInterrupt:
    sys.exit(130)
