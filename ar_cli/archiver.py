"""Forwards archiver calls, such as `ar rcs libx.a x.o`, to the system `ar` that ours shadows.

A C build makes many such calls, so this module imports as little as it can.
"""

import os
import sys

_OPERATIONS = "dmpqrtx"
# The operation and modifier letters of the GNU, LLVM and BSD archivers. The name of each of our
# commands contains a letter outside this set.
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
# A version manager's shim may run this program again. This environment variable lists the paths
# already tried, so that the two cannot call each other for ever.
_TRIED = "PURRA_AR_TRIED"


def is_archiver_call(arguments: list[str]) -> bool:
    """Whether the arguments are meant for the archiver rather than for Purra."""
    while arguments[:1] == ["-v"]:  # both programs accept -v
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
    # `ar list` and `ar status` use only archiver letters, but whoever types them wants our help.
    operations = sum(letter in _OPERATIONS for letter in first)
    is_key = operations == 1 or (operations == 0 and ("s" in first or first == "V"))
    return is_key and (len(arguments) > 1 or len(first) < 4)


def exec_archiver(arguments: list[str]) -> None:
    """Replace this process with the next `ar` on PATH, or exit 127 if there is none."""
    import signal

    tried = os.environ.get(_TRIED, "").split(os.pathsep)
    # Python ignores these signals, and the archiver would inherit that setting.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    for folder in os.get_exec_path():
        path = os.path.abspath(os.path.join(folder, "ar"))
        try:
            if path not in tried and os.path.isfile(path) and not _is_ours(path):
                env = {**os.environ, _TRIED: os.pathsep.join([*tried, path])}
                # Behind a shim, the first `ar` adds the advice.
                if _may_be_meant_for_us(arguments) and _TRIED not in os.environ:
                    _run_and_advise(path, arguments, env)
                os.execve(path, [path, *arguments], env)
        except OSError:  # skip a file that cannot be run, as a shell does
            continue
    print(
        "error [archiver_not_found]: This is Purra's ar, and PATH has no archiver to hand "
        "this call to. Install binutils, or see `ar -h` for Purra's commands.",
        file=sys.stderr,
    )
    sys.exit(127)


def _may_be_meant_for_us(arguments: list[str]) -> bool:
    """A word such as `ls` or `ps` with no archive after it, which gets the archiver's usage."""
    first, *rest = (it for it in arguments if it != "-v")
    return first == "ls" or (first.isalpha() and (not rest or rest[0].startswith("-")))


def _run_and_advise(path: str, arguments: list[str], env: dict[str, str]) -> None:
    """Wait for the archiver, so that our line comes under its page of usage and is seen."""
    _, status = os.waitpid(os.posix_spawn(path, [path, *arguments], env), 0)
    code = os.waitstatus_to_exitcode(status)
    if code > 0:
        print(
            f"That came from the archiver, {path}. For Purra's commands, such as `ar runs list` "
            "and `ar functions list`, see `ar -h`.",
            file=sys.stderr,
        )
    sys.exit(code if code >= 0 else 128 - code)


def _is_ours(path: str) -> bool:
    """Recognise Purra's `ar` by content, since another environment on PATH may have a copy."""
    with open(path, "rb") as file:
        start = file.read(4096)
    return start.startswith(b"#!") and b"from ar_cli import" in start
