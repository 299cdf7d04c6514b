"""Text that is piped in or read from a file: its size, its encoding, and a chat's `/help`."""

import json
import random
from pathlib import Path

import pytest

from tests.cli.bookings import GREETING
from tests.cli.command import AR, ar
from tests.cli.terminal import Terminal
from tests.faas.wire import CREATED, DONE, URN, Server, frames, reply

OK = reply(frames(b'"ok"'), DONE)
BOM = b"\xef\xbb\xbf"
# Keeps what the model is sent, in a file.
LISTENER = """
import json
from purra import Agent, Limits
from purra.testing import ScriptedModel

def reply(request):
    with open("heard", "a") as heard:
        print(json.dumps(request.messages[-1].text), file=heard)
    return "ok"

agent = Agent(ScriptedModel(reply), response_presentation="direct")
small = agent.replace(limits=Limits(input_bytes=100))
"""
OTHER_ENCODINGS = [
    ("latin-1", "line 1 has the byte 0xeb"),
    ("utf-16", "byte order mark of UTF-16"),
    ("utf-16-be", "is not UTF-8"),
    ("utf-32", "is not UTF-8"),
]


@pytest.fixture(autouse=True)
def listener(empty_folder):
    Path("listener.py").write_text(LISTENER)


def heard():
    return (
        [json.loads(it) for it in Path("heard").read_text().splitlines()]
        if Path("heard").exists()
        else []
    )


def exec_(server, *options, **more):
    return ar("exec", "--agent", URN, "--server", server.address, *options, **more)


@pytest.mark.parametrize("bom", [b"", BOM])
def test_a_dash_sends_all_of_stdin_as_one_message(bom):
    message = "Zoë\r\n\n/exit\n" + "你" * 50_000
    done = ar("run", "listener:agent", "-", stdin=bom + f"{message}\r\n".encode())
    assert (done.returncode, done.stdout, heard()) == (0, "ok\n", [message])


def test_a_workflow_takes_a_dash_too_and_still_reads_utf_16():
    assert ar("run", GREETING, "-", stdin='"Zoë"'.encode("utf-16")).stdout == "Hello, Zoë.\n"


@pytest.mark.parametrize(
    ("arguments", "piped", "code", "said"),
    [
        (["listener:agent", "-"], BOM + b" \n", 2, "that is empty"),
        (["listener:small", "-"], b"x" * 101, 1, "input_bytes"),
        (["listener:small"], b"x" * 200_000, 1, "A line of the input"),
        (["listener:agent", "-"], b"fine\n\ncaf\xe9", 2, "line 3 has the byte 0xe9"),
        (["listener:agent", "-"], "plain".encode("utf-16-le"), 2, "line 1 has a zero byte"),
    ],
    ids=["empty", "large", "long line", "third line", "no mark"],
)
def test_a_refused_message_reaches_no_model(arguments, piped, code, said):
    done = ar("run", *arguments, stdin=piped)
    assert (done.returncode, done.stdout, heard()) == (code, "", [])
    assert said in done.stderr


@pytest.mark.parametrize(("encoding", "cause"), OTHER_ENCODINGS)
def test_every_reader_refuses_another_encoding_and_sends_nothing(encoding, cause):
    Path("body").write_bytes(data := '{"message": "Zoë"}\n'.encode(encoding))
    with Server() as server:
        for done in (
            ar("run", "listener:agent", stdin=data),
            ar("run", "listener:agent", "-", stdin=data),
            ar("deploy", "-s", "-", "--server", server.address, stdin=data),
            exec_(server, stdin=data),
            exec_(server, "--args", "-", stdin=data),
            exec_(server, "--args", "@body"),
        ):
            assert (done.returncode, done.stdout, cause in done.stderr) == (2, "", True)
    assert (server.requests, heard()) == ([], [])


def test_a_chat_drops_the_mark_and_stops_at_a_line_that_is_not_utf_8():
    piped = BOM + "Zoë\r\n".encode() + b"caf\xe9\nunsent\n"
    with Server(OK) as server:
        for done in ar("run", "listener:agent", stdin=piped), exec_(server, stdin=piped):
            assert (done.returncode, "line 2 has the byte 0xe9" in done.stderr) == (2, True)
    assert (heard(), server.bodies) == (["Zoë"], [{"message": "Zoë"}])


@pytest.mark.slow
def test_a_terminal_is_asked_again():
    with Terminal(AR, "run", "listener:agent") as terminal:
        terminal.expect("> ")
        terminal.type("caf\udce9\n")
        terminal.expect("is not UTF-8")
        terminal.type("café\n/exit\n")
        assert (terminal.exit_code(), heard()) == (0, ["café"])


def test_a_character_that_two_reads_split_arrives_whole():
    chance = random.Random(7)
    lines = ["".join(chance.choices("aé你😀", k=chance.randint(1, 40_000))) for _ in range(6)]
    with Server(*[OK] * len(lines)) as server:
        assert exec_(server, stdin="\n".join(lines)).returncode == 0
    assert server.bodies == [{"message": line} for line in lines]


@pytest.mark.parametrize("source", ["-", "@-", "@a body.json"])
@pytest.mark.parametrize("bom", [b"", BOM])
def test_a_large_body_goes_out_byte_for_byte(source, bom):
    body = f'{{ "n": 1.50,\r\n"message": "{"你" * 60_000}" }}\n'.encode()
    Path("a body.json").write_bytes(bom + body)
    with Server(OK) as server:
        done = exec_(server, "--args", source, stdin=bom + body if source[-1] == "-" else b"")
    assert (done.returncode, [it.body for it in server.requests]) == (0, [body])


@pytest.mark.parametrize(
    ("options", "piped", "said"),
    [
        (["--args", "@absent"], "", "No such file"),
        (["--args", "@."], "", "Is a directory"),
        (["--args", "@"], "", "Cannot read the file"),
        (["--args", "-"], "", "The piped body is not valid JSON"),
        (["--args", "-"], "{}\n{}\n", "The piped body is not valid JSON"),
        (["--args", "-", "--max-args-bytes", "2"], "{} ", "--max-args-bytes (2)"),
        (["--args", "@/dev/zero"], "", "--max-args-bytes (6291456)"),
    ],
)
def test_a_bad_body_is_a_usage_error(options, piped, said):
    with Server() as server:
        done = exec_(server, *options, stdin=piped)
    assert (done.returncode, server.requests, said in done.stderr) == (2, [], True)


def test_a_spec_can_be_piped_in():
    spec = {"name": "0@svc@demo", "description": "é" * 100_000, "enableSessionCtx": True}
    piped = BOM + json.dumps(spec, ensure_ascii=False).encode()
    with Server(reply(CREATED)) as server:
        deploy = "deploy", "-s", "-", "--server", server.address, "--quiet"
        assert ar(*deploy, stdin=piped).stdout == f"{URN}\n"
        assert ar(*deploy, "--max-spec-bytes", "150000", stdin=piped).returncode == 2
        assert "The piped spec is not valid JSON" in ar(*deploy).stderr
    assert server.bodies == [spec]


def test_help_is_answered_by_each_chat_and_sent_to_nobody():
    piped = " /help\n/help me\n"
    with Server(OK) as server:
        remote, local = exec_(server, stdin=piped), ar("run", "listener:agent", stdin=piped)
    assert (server.bodies, heard()) == ([{"message": "/help me"}], ["/help me"])
    assert (remote.stdout, local.stdout) == ('"ok"\n', "ok\n")
    for command in "/approve", "/reject", "/resolve", "/steer", "/wait", "/cancel", "/exit":
        assert command in remote.stderr
    assert "/exit" in local.stderr and "/approve" not in local.stderr


def test_json_is_short_for_output_json():
    lines = ar("run", "listener:agent", "Hi", "--json", "--db", "runs.db").stdout.splitlines()
    last = json.loads(lines[-1])
    assert last["kind"] == "run.completed"
    resumed = ar("resume", "listener:agent", last["run_id"], "--json", "--db", "runs.db")
    assert resumed.stdout.splitlines() == lines
