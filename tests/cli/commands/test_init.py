"""`ar init`, and a conversation with what it writes."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from examples import local_model as llama
from tests.cli.command import ar, ar_process, started, stored_runs
from tests.cli.serving import serving

URN = "sn:cn:yrk:default:function:0@agents@my-shop:latest"


@pytest.fixture
def model(local_model):
    name = f"openai:{llama.MODEL}"
    return {"PURRA_MODEL": name, "OPENAI_BASE_URL": local_model, "OPENAI_API_KEY": "unused"}


def test_the_spec_has_all_that_a_cluster_needs(tmp_path):
    done = ar("init", "my-shop")
    assert done.returncode == 0
    assert f"ar exec --agent {URN} --server " in done.stdout
    spec = json.loads(Path("my-shop/spec.json").read_text())
    assert (spec["kind"], spec["storageType"], spec["enableSessionCtx"]) == ("faas", "local", True)
    assert spec["timeout"] > 0 and 300 <= spec["cpu"] <= 16000 and spec["memory"] >= 128
    assert spec["codePath"] == str(tmp_path.resolve() / "my-shop")


@pytest.mark.slow
def test_the_agent_takes_a_postgres_url_for_a_database_and_not_a_path():
    ar("init", "shop")
    source = "from shop.agent import agent; print(type(agent.repository).__name__)"
    env = os.environ | {"PURRA_DB": "postgresql://ada:secret@127.0.0.1:9/runs"}
    assert subprocess.check_output([sys.executable, "-c", source], env=env).split() == [
        b"PostgresRepository"
    ]


@pytest.mark.slow
def test_a_model_server_that_is_not_running_is_named(monkeypatch):
    ar("init", "shop")
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unanswered.getsockname()[1]}"
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://{address}/v1")
        monkeypatch.setenv("PURRA_MODEL", "openai:m")
        with started("run", "shop/agent.py:agent", "Hi") as process:
            assert process.stderr.readline().startswith("[model] asleep until ")
            assert address in process.stderr.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait() == 130


def test_json_names_the_files_and_the_function():
    written = json.loads(ar("init", "my-shop", "--json").stdout)
    assert written.pop("functionVersionUrn") == URN
    assert set(map(Path, written.values())) == set(Path("my-shop").iterdir())


def test_nothing_is_overwritten_or_left_half_written():
    Path("shop").mkdir()
    Path("shop/spec.json").write_text("mine")
    done = ar("init", "shop")
    assert (done.returncode, done.stdout) == (2, "")
    assert {path.name: path.read_text() for path in Path("shop").iterdir()} == {"spec.json": "mine"}


@pytest.mark.parametrize("name", ["", "my_shop", 'a"b', "shop-", "x" * 129])
def test_a_name_that_the_platform_would_refuse(name):
    assert ar("init", name).returncode == 2
    assert list(Path().iterdir()) == []


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_ar_run_on_the_real_model(model):
    ar("init", "my-shop")
    done = ar_process("run", "my-shop/agent.py:agent", "Where is my order A1001?", **model)
    assert done.returncode == 0, done.stderr
    assert "[lookup_order] done" in done.stderr
    assert [run.status for run in stored_runs("my-shop/runs.db")] == ["completed"]


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_an_approval_on_the_real_model_outlives_a_sigkill_of_the_server(model, tmp_path):
    def say(server, line):
        options = "--agent", URN, "--server", server.address, "--session-ctx", "c1"
        done = ar("exec", *options, stdin=f"{line}\n")
        assert done.returncode == 0, done.stdout + done.stderr
        events = [json.loads(line) for line in done.stdout.splitlines()]
        return [
            (event["kind"], event["payload"].get("tool")) for event in events if "kind" in event
        ]

    ar("init", "my-shop")
    refunds = Path("my-shop/refunds.txt")
    with serving(tmp_path, **model) as server:
        assert URN in ar("deploy", "-s", "my-shop/spec.json", "--server", server.address).stdout
        assert ("tool.completed", "lookup_order") in say(server, "Where is my order A1001?")
        assert ("approval.requested", "refund_order") in say(server, "Please refund it.")
    assert server.process.returncode == -9
    assert not refunds.exists()
    with serving(tmp_path, **model) as server:
        assert ("tool.completed", "refund_order") in say(server, "/approve")
    assert refunds.read_text() == "A1001\n"
    assert [run.status for run in stored_runs("my-shop/runs.db")] == ["completed"] * 2
    assert Path("serve.log").read_text() == ""
