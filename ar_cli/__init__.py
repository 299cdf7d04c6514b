"""`ar`, the command line of Purra."""

import sys

__version__ = "0.1.0"


def main() -> None:
    """The command `ar`, which shares its name with the archiver."""
    from ar_cli.archiver import hand_off, is_archiver_call

    if is_archiver_call(sys.argv[1:]):
        hand_off(sys.argv[1:])
    purra()


def purra() -> None:
    """The command `purra`: the same, under a name of its own."""
    # Answered before any import: typer alone takes several times as long as the interpreter.
    if sys.argv[1:] == ["--version"]:
        print(f"ar {__version__}")
        return
    try:
        from ar_cli.app import app

        app()
    except KeyboardInterrupt:
        sys.exit(130)
