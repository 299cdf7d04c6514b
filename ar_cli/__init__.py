"""`ar`, the command line of Purra."""

import sys

__version__ = "0.1.0"


def main() -> None:
    # Answered before any import: typer alone takes several times as long as the interpreter.
    if sys.argv[1:] == ["--version"]:
        print(f"ar {__version__}")
        return
    try:
        from ar_cli.app import app

        app()
    except KeyboardInterrupt:
        sys.exit(130)
