"""`ar`, the command line of Purra."""

import sys

from ar_cli.version import __version__


def main() -> None:
    """Entry point of `ar`. Calls meant for the binutils archiver are forwarded to it."""
    from ar_cli.archiver import exec_archiver, is_archiver_call

    if is_archiver_call(sys.argv[1:]):
        exec_archiver(sys.argv[1:])
    purra()


def purra() -> None:
    """Entry point of `purra`: the same commands, but nothing is forwarded to the archiver."""
    # Handled before any import, as importing typer takes several times as long as starting Python.
    if sys.argv[1:] == ["--version"]:
        print(f"ar {__version__}")
        return
    try:
        from ar_cli.app import app

        app()
    except KeyboardInterrupt:
        sys.exit(130)
