import json
import os
import stat
from pathlib import Path
from random import Random

import pytest

from purra import PurraError
from purra.operations.exports import export
from purra.testing import ScriptedModel, call, replay
from tests.replay import desk as scene
from tests.replay.desk import desk, finish
from tests.support import agent_of, first

FROZEN = Path(__file__).with_name("export-1.json")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.json"


async def error_of(work):
    with pytest.raises(PurraError) as raised:
        await work
    return raised.value


async def test_it_needs_no_store_and_can_be_read(path):
    await scene.write(path)
    text = path.read_text("utf-8")
    assert '"content": "A17 is in Tromsø \\ud83c"' in text
    assert list(json.loads(text).items())[:2] == [("format", "purra-run"), ("version", 1)]
    assert await replay(desk([]), path) == await replay(desk([]), str(path)) == []


async def test_version_1_opens_for_good():
    assert await replay(desk([]), FROZEN) == []
    [difference] = await replay(desk([], hooks={"on_input": lambda *_: "Other."}), FROZEN)
    assert difference.where == "model call 1, message 4"  # after the session's history


def _whole_numbers(text):
    return int(number) if (number := float(text)).is_integer() else number


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: json.dumps(json.loads(text), sort_keys=True, indent="\t").encode(),
        lambda text: json.dumps(json.loads(text, parse_float=_whole_numbers)).encode(),
        lambda text: text.replace("A17", "Z99").encode(),
    ],
    ids=["CRLF", "BOM", "sorted keys", "one line", "redacted"],
)
async def test_it_survives_git_and_editors(path, save):
    path.write_bytes(save(FROZEN.read_text("utf-8")))
    assert await replay(desk([]), path) == []


async def test_a_name_may_be_replaced_by_a_shorter_one(path):
    agent = agent_of(ScriptedModel(["Hello."], context_window=9000))
    run = await finish(await agent.submit("I am Bartholomew Featherstonehaugh"))
    await export(agent.repository, run.id, path)
    path.write_bytes(path.read_bytes().replace(b"Bartholomew Featherstonehaugh", b"X"))
    assert await replay(agent, path) == []


@pytest.mark.parametrize("umask", [0, 0o277])
async def test_only_its_owner_can_read_it_even_over_another_file(path, umask):
    path.write_text("old")
    path.chmod(0o666)
    with path.open() as opened_earlier:
        before = os.umask(umask)
        try:
            await scene.write(path)
        finally:
            os.umask(before)
        assert opened_earlier.read() == "old"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(path.parent.iterdir()) == [path]


async def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    error = await error_of(scene.write(path))
    assert (error.code, "No space left" in error.message) == ("write_failed", True)
    assert (list(path.parent.iterdir()), path.read_text()) == ([path], "old")


async def test_it_takes_the_place_of_a_regular_file_only(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for path in pipe, tmp_path, tmp_path / "missing" / "run.json", tmp_path / "\0":
        assert (await error_of(scene.write(path))).code == "write_failed"
    assert (list(tmp_path.iterdir()), pipe.is_fifo()) == ([pipe], True)


async def test_an_id_that_is_no_root_runs(path):
    agent = agent_of([call("clerk", task="Go"), "Ok."], agent_of(["Hi."], name="clerk").as_tool())
    run = await finish(await agent.submit("Go"))
    child_id = (await first(run, "child.started")).payload.child_run_id
    assert f"Export Run {run.id}," in str(await error_of(export(agent.repository, child_id, path)))
    assert (await error_of(export(agent.repository, "other", path))).code == "unknown_run"
    assert not path.exists()


def edited(edit):
    document = json.loads(FROZEN.read_bytes())
    edit(document)
    return json.dumps(document).encode()


BAD_FILES = {
    "empty": (lambda: b"", "not whole JSON"),
    "cut off": (lambda: FROZEN.read_bytes()[:-40], "not whole JSON"),
    "UTF-16": (lambda: FROZEN.read_text("utf-8").encode("utf-16"), "in UTF-8"),
    "a database": (lambda: b"SQLite format 3\0\xff", "not whole JSON"),
    "too deep": (lambda: b"[" * 100_000, "nested too deeply"),
    "other JSON": (lambda: b'[{"format": "purra-run"}]', 'lacks "format"'),
    "no version": (lambda: edited(lambda it: it.pop("version")), "`version`"),
    "no commits": (lambda: edited(lambda it: it["commits"].clear()), "events end at 0"),
    "no end": (lambda: edited(lambda it: it["commits"].pop()), "last_seq is"),
    "a gap": (lambda: edited(lambda it: it["commits"].pop(2)), "is missing"),
    "no history": (lambda: edited(lambda it: it["histories"].clear()), "history"),
    "out of order": (lambda: edited(lambda it: it["commits"][0]["events"].reverse()), "not fit"),
}


@pytest.mark.parametrize(("content", "words"), BAD_FILES.values(), ids=BAD_FILES)
async def test_a_damaged_or_foreign_file(path, content, words):
    path.write_bytes(content())
    error = await error_of(replay(desk([]), path))
    assert (error.code, words in error.message) == ("invalid_export", True), error
    assert error.message.startswith(str(path))
    assert "backup" not in error.message


async def test_a_file_that_is_missing(tmp_path):
    for path in tmp_path / "missing.json", tmp_path, "nul\0":
        assert (await error_of(replay(desk([]), path))).code == "invalid_export"


@pytest.mark.parametrize(
    "edit",
    [
        lambda it: it.update(version=2, commits="in another form"),
        lambda it: it["commits"][1]["events"][0].update(kind="model.dreamed"),
    ],
)
async def test_a_file_from_a_later_release(path, edit):
    path.write_bytes(edited(edit))
    assert (await error_of(replay(desk([]), path))).code == "run_too_new"


def damage(document, random):
    """Change, remove or swap one thing, anywhere."""
    places = [(document, key) for key in document]
    for container, key in places:
        if isinstance(value := container[key], dict | list):
            places += ((value, it) for it in (value if type(value) is dict else range(len(value))))
    container, key = random.choice(places)
    other, other_key = random.choice(places)
    if random.random() < 0.3:
        del container[key]
    else:
        values = [None, "", "x", -1, 0, 10**30, [], {}, True, json.dumps(other[other_key])]
        container[key] = random.choice([*values, *[json.loads(values[-1])] * 5])


@pytest.mark.parametrize("live", [False, True])
async def test_any_damage_gives_a_list_or_a_coded_error(path, live):
    codes = set()
    for seed in [*range(150), 921]:
        path.write_bytes(edited(lambda it, seed=seed: damage(it, Random(seed))))
        try:
            await replay(desk([], scene.REPLIES), path, live=live)
        except PurraError as error:
            assert error.code in ("invalid_export", "run_too_new"), (seed, error)
            codes.add(error.code)
    assert "invalid_export" in codes
