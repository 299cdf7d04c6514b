"""Handing archiver calls to the `ar` that ours shadows. C builds make many: import little."""

import os
import sys

_OPERATIONS = "dmpqrtx"
# Those of GNU, LLVM and BSD. The name of each of our commands has a letter that is not here.
_LETTERS = set(_OPERATIONS + "abcCDfijlLMNoOPsSTuUvVz")
_OPTIONS = (
    "-X",
    "--format",
    "--output",
    "--plugin",
    "--record-libdeps",
    "--rsp-quoting",
    "--target",
    "--thin",
)
# A version manager's shim leads back to us. This lists those tried, so that it cannot loop.
_TRIED = "PURRA_AR_TRIED"


def is_archiver_call(arguments: list[str]) -> bool:
    while arguments[:1] == ["-v"]:  # both programs have it
        arguments = arguments[1:]
    if not arguments:
        return False
    first = arguments[0]
    if first.startswith(("@", *_OPTIONS)):
        return True
    if first.startswith("-l") or (first[:1] == "-" and _LETTERS.issuperset(first[1:])):
        return first.strip("-v") != ""
    if not _LETTERS.issuperset(first):
        return False
    # `ar list` and `ar status` are guesses at a command of ours, and should get our help.
    operations = sum(letter in _OPERATIONS for letter in first)
    is_key = operations == 1 or (operations == 0 and ("s" in first or first == "V"))
    return is_key and (len(arguments) > 1 or len(first) < 4)


def hand_off(arguments: list[str]) -> None:
    """Become the archiver. Never returns."""
    import signal

    tried = os.environ.get(_TRIED, "").split(os.pathsep)
    # Python ignores these, and the archiver would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    for folder in os.get_exec_path():
        path = os.path.abspath(os.path.join(folder, "ar"))
        try:
            if path not in tried and os.path.isfile(path) and not _is_ours(path):
                os.execve(
                    path,
                    [path, *arguments],
                    {**os.environ, _TRIED: os.pathsep.join([*tried, path])},
                )
        except OSError:  # as a shell does, pass over what cannot be run
            continue
    print(
        "error [archiver_not_found]: This is Purra's ar, and PATH has no archiver to hand "
        "this call to. Install binutils, or see `ar -h` for Purra's commands.",
        file=sys.stderr,
    )
    sys.exit(127)


def _is_ours(path: str) -> bool:
    """By content, since another environment on PATH may have its own copy."""
    with open(path, "rb") as file:
        start = file.read(4096)
    return start.startswith(b"#!") and b"from ar_cli import" in start
