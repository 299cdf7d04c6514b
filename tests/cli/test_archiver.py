"""`ar` shadows the archiver, and must not break a C build."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import typer.main

from ar_cli.app import app
from ar_cli.archiver import is_archiver_call
from tests.cli.command import AR, ar, ar_process
from tests.components import unavailable

BIN = str(Path(AR).parent)


def program(folder: str, script: str) -> str:
    path = Path(folder, "ar").absolute()
    path.parent.mkdir()
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path.parent)


@pytest.mark.slow
def test_make_builds_a_c_library_in_the_activated_environment():
    path = f"{BIN}:{os.environ['PATH']}"
    if not all(map(shutil.which, ("cc", "make"))):
        unavailable("building a C library needs cc and make")
    assert shutil.which("ar", path=path) == AR
    Path("x.c").write_text("int x(void) { return 42; }\n")
    Path("main.c").write_text("int x(void);\nint main(void) { return x(); }\n")
    Path("Makefile").write_text(
        "main: main.o libx.a\n\tcc -o main main.o libx.a\nlibx.a: x.o\n\tar rcs libx.a x.o\n"
    )
    subprocess.run(["make"], env=os.environ | {"PATH": path}, check=True)
    assert subprocess.run(["./main"]).returncode == 42
    assert "x.o\n" in ar_process("t", "libx.a", PATH=path).stdout


@pytest.mark.parametrize(
    "call",
    [
        *("rcs a b", "cru a b", "-rcs a b", "qc a b", "csrDT a b", "t a", "t", "x a", "s a"),
        *(
            "-v -t a",
            "-c -r a b",
            "-M",
            "-V",
            "-X32_64 t a",
            "@file",
            "--plugin p rc a",
            "--thin r",
        ),
    ],
)
@pytest.mark.slow
def test_archiver_calls_arrive_whole_and_before_any_heavy_import(call):
    path = program("real", 'printf "%s|" "$@"; exit 7')
    done = ar_process(*call.split(), PATH=f"{BIN}:{path}", PYTHONPROFILEIMPORTTIME="1")
    assert (done.returncode, done.stdout) == (7, call.replace(" ", "|") + "|")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"ar_cli", "typer", "purra"} == {"ar_cli"}


@pytest.mark.parametrize(
    ("call", "code", "advises"),
    [("ls", 1, True), ("ps -a", 1, True), ("V", 0, False), ("t missing.a", 9, False)],
)
def test_a_word_that_the_archiver_refuses_gets_a_pointer_to_our_help(call, code, advises):
    path = program("real", f"echo its usage >&2; exit {code}")
    done = ar_process(*call.split(), PATH=f"{BIN}:{path}")
    theirs, *ours = done.stderr.splitlines()
    assert (done.returncode, theirs) == (code, "its usage")
    assert ["`ar -h`" in line for line in ours] == [True] * advises


def test_our_own_calls_stay():
    for first in [*typer.main.get_command(app).commands, "-h", "--help", "--verbose", "status"]:
        assert not is_archiver_call([first, "x"])
        assert not is_archiver_call(["-v", first, "x"])
    assert not any(map(is_archiver_call, ([], ["-v"], ["list"], ["--version"], [""], ["-"])))


@pytest.mark.slow
def test_another_environment_and_a_shim_are_passed_over():
    Path("other").mkdir()
    shutil.copy(AR, "other")
    path = [BIN, "other", program("shims", f'exec "{AR}" "$@"')]
    done = ar_process("t", "a", PATH=":".join(path))
    assert done.returncode == 127
    assert "[archiver_not_found]" in done.stderr
    assert (
        ar_process("t", "a", PATH=":".join([*path, program("real", "echo real")])).stdout
        == "real\n"
    )


@pytest.mark.slow
def test_purra_is_the_same_command_and_never_hands_off():
    purra = Path(BIN, "purra")
    usage = subprocess.run([purra, "-h"], capture_output=True, text=True).stdout
    assert usage.partition("\n")[2] == ar("-h").stdout.partition("\n")[2]
    env = os.environ | {"PATH": program("real", "exit 7")}
    assert subprocess.run([purra, "rcs", "a", "b"], env=env).returncode == 2
