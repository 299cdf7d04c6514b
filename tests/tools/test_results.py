"""What the model is given for each kind of value that a tool returns."""

import enum
import io
import ipaddress
import json
import sqlite3
import threading
import tracemalloc
from array import array
from collections import ChainMap, Counter, UserString, deque
from contextlib import closing
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath
from subprocess import CompletedProcess
from types import SimpleNamespace

import httpx
import msgspec
import numpy as np
import pandas as pd
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from purra import File, Image, Limits, ModelCapabilities, tool
from purra.core.values.config import AgentSpec
from purra.core.values.tool_results import to_content
from purra.testing import ScriptedModel, call
from tests.support import agent_of, run_script

NO_FORM = "[a object, which has no JSON form]"
PDF = File(b"%PDF-1.7", "application/pdf", name="bill.pdf")


async def content_of(value, *, takes=False, **options):
    model = ScriptedModel([call("get"), "done"], images=takes, files=takes)
    async with agent_of(model, tool(policy="write", name="get")(lambda: value), **options) as agent:
        message = (await agent.invoke("go")).messages[2]
    assert not message.is_error
    return message.content


def strict_json(text):
    def members(pairs):
        assert len(dict(pairs)) == len(pairs), "a key is repeated"
        return dict(pairs)

    return json.loads(text, object_pairs_hook=members, parse_constant=pytest.fail)


async def assert_arrives(value, data):
    # As text, since 1 == True == 1.0.
    assert json.dumps(strict_json(await content_of(value))) == json.dumps(data)


NUMPY = [
    ([np.int8(3), np.uint64(2**63), np.float32(0.5), np.bool_(False)], [3, 2**63, 0.5, False]),
    ([np.float64("nan"), np.longdouble(2), np.str_("a"), np.complex64(1j)], [None, 2.0, "a", "1j"]),
    (np.array([[1.5, np.nan], [0, 2]]), [[1.5, None], [0.0, 2.0]]),
    (np.array(7), 7),
    (np.array("2030-01-02", "M8[D]"), "2030-01-02"),
    (np.array(["2030-01-02T03", "NaT"], "M8[ns]"), ["2030-01-02T03:00:00.000000000", None]),
    (np.array([90 * 10**9, 1, "NaT"], "m8[ns]"), ["PT90S", "1 nanoseconds", None]),
    (np.timedelta64(2, "M"), "2 months"),
    (np.array([(1, [2, 3])], [("id", "i4"), ("at", "i2", 2)]), [{"id": 1, "at": [2, 3]}]),
    (np.array([{None: 1}, object()]), [{"null": 1}, NO_FORM]),
    (np.ma.array([1, 2], mask=[False, True]), [1, None]),
    (np.arange(5000), list(range(5000))),
    (np.ones((3, 2000), bool), [[True] * 2000] * 3),
]
SALES = pd.DataFrame({"city": ["Oslo", "Oslo", "Rome"], "sold": [1, 2, 4]})
PANDAS = [
    (SALES.head(1), [{"city": "Oslo", "sold": 1}]),
    (SALES.tail(1), [{"index": 2, "city": "Rome", "sold": 4}]),
    (SALES.groupby("city").sum(), [{"city": "Oslo", "sold": 3}, {"city": "Rome", "sold": 4}]),
    (SALES.sold, [1, 2, 4]),
    (pd.Series([0, 0, 0, 1, 1, 2]).value_counts(), {"0": 3, "1": 2, "2": 1}),
    (SALES.set_index("city").sold, {"Oslo": 1, "Oslo (2)": 2, "Rome": 4}),
    (SALES.columns, ["city", "sold"]),
    (pd.DataFrame([[2**60 + 1, 0.5]], columns=["a", "a"]), [{"a": 2**60 + 1, "a (2)": 0.5}]),
    (pd.DataFrame({"n": range(3000)}), [{"n": n} for n in range(3000)]),
    (pd.array([1, None], "Int64"), [1, None]),
    (pd.Series(pd.to_datetime(["2030-01-02", None])), ["2030-01-02T00:00:00", None]),
    ([pd.NA, pd.Timedelta(hours=1), pd.Period("2030-01")], [None, "PT3600S", "2030-01"]),
]
KEYS = [
    (Counter(["a", None]), {"a": 1, "null": 1}),
    ({True: 1, ("a", 2): 2, date(2030, 1, 2): 3}, {"true": 1, '["a",2]': 2, "2030-01-02": 3}),
    ({np.int64(1): 1, np.bool_(False): 2, float("inf"): 3}, {"1": 1, "false": 2, "inf": 3}),
    ([{1: "int", "1": "str"}], [{"1 (2)": "int", "1": "str"}]),
    ({date(2030, 1, 2): 1, "2030-01-02": 2}, {"2030-01-02 (2)": 1, "2030-01-02": 2}),
    ({None: 1, "null": 2, "null (2)": 3}, {"null (3)": 1, "null": 2, "null (2)": 3}),
    ({object(): 1, object(): 2}, {NO_FORM: 1, f"{NO_FORM} (2)": 2}),
]


@dataclass
class Report:
    rows: object


class Row(msgspec.Struct, tag="row", rename="camel"):
    row_data: object


class Model(pydantic.BaseModel):
    day: date
    extra: object = None


class Account:
    def __init__(self):
        self.name, self.api_key, self._pin, self.lock = "Ana", "sk-1", 1234, threading.Lock()


class Slotted:
    __slots__ = ("_hidden", "unset", "x")

    def __init__(self):
        self.x = self._hidden = 1

    def __str__(self):
        return repr(self)


class Elided:
    def __len__(self):
        return 3

    def __iter__(self):
        return iter([1, 2, 3])

    def __str__(self):
        return "[1 ... 3]"


class Unprintable:
    def __str__(self):
        raise RuntimeError


class Invoice:
    def to_dict(self):
        return {"total": 1}

    def __str__(self):
        return "Invoice 1"


class Client:
    def __repr__(self):
        return "Client(key='sk-1')"

    def close(self): ...


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def written(buffer, data):
    buffer.write(data)
    return buffer


def printed(kind, text):
    return f"[a {kind}, which has no JSON form. It prints as: {text}]"


MISPLACED = "[a File, which is shown only if it is returned alone or in a list]"
OTHERS = [
    ([{1}, deque([2]), {"a": 3}.values(), {"a": 3}.items()], [[1], [2], [3], [["a", 3]]]),
    ([range(2), array("i", [4]), ChainMap({"a": 1})], [[0, 1], [4], {"a": 1}]),
    ([b"abc", Decimal("1.10"), Fraction(1, 3), UserString("u")], ["YWJj", "1.10", "1/3", "u"]),
    ([PurePosixPath("/a"), ipaddress.ip_network("10.0.0.0/8")], ["/a", "10.0.0.0/8"]),
    ([ValueError("bad"), pydantic.SecretStr("s")], ["bad", "**********"]),
    (enum.Enum("Odd", {"a": range(1)}).a, [0]),
    (Report(Row({None: "\ud800"})), {"rows": {"type": "row", "rowData": {"null": "\ud800"}}}),
    (Model(day=date(2030, 1, 2), extra=np.int8(1)), {"day": "2030-01-02", "extra": 1}),
    (SimpleNamespace(a=SimpleNamespace(b=1)), {"a": {"b": 1}}),
    (
        Account(),
        {"name": "Ana", "api_key": "[left out]", "lock": "[a lock, which has no JSON form]"},
    ),
    (SimpleNamespace(sort_key="a", token="2"), {"sort_key": "a", "token": "2"}),
    (Plain(client=Client()), {"client": "[a Client, which has no JSON form]"}),
    (
        CompletedProcess(object(), 0),
        printed("CompletedProcess", "CompletedProcess(args=<object object>, returncode=0)"),
    ),
    ([written(io.StringIO(), "a,b"), written(io.BytesIO(), b"abc")], ["a,b", "YWJj"]),
    (Invoice(), {"total": 1}),
    ({"a": PDF, "b": Report([PDF])}, {"a": MISPLACED, "b": {"rows": [MISPLACED]}}),
    ({"a": ["file", "b"]}, {"a": ["file", "b"]}),
    (
        [httpx.Response(200, headers={"set-cookie": "k"})],
        [printed("Response", "<Response [200 OK]>")],
    ),
    (
        [type("Cart", (Account,), {"total": property(lambda _: 5)})()],
        ["[a Cart, which has no JSON form]"],
    ),
    (Slotted(), {"x": 1}),
    (Elided(), [1, 2, 3]),
    ([1, Unprintable()], [1, "[a Unprintable, which has no JSON form]"]),
    ([int, lambda: 0], [printed("type", "<class 'int'>"), "[a function, which has no JSON form]"]),
]


@pytest.mark.parametrize(("value", "data"), NUMPY + PANDAS + KEYS + OTHERS, ids=lambda _: "")
async def test_data_arrives_whole(value, data):
    await assert_arrives(value, data)


@pytest.mark.parametrize(
    "name",
    [
        *["github_token", "openai_key", "password_hash", "client_secret_id", "cookies", "auth"],
        *["Authorization", "X-Api-Key", "stripeKey", "accessToken", "api_keys", "oauth_code"],
    ],
)
async def test_an_undeclared_object_shows_no_text_under_the_name_of_a_credential(name):
    for secret in "sk-1", b"sk-1", ("ana", "sk-1"), {"a": {"sk-1"}}, Report("sk-1"):
        named = {name: secret}
        held = Plain(**named, a=[named], b=Report(named), c=SimpleNamespace(**named))
        text = await content_of([held, Plain(pairs=list(named.items()))])
        assert "sk-1" not in text and "c2stMQ" not in text and text.count("[left out]") >= 5


async def test_an_undeclared_object_keeps_its_other_data():
    data = {"author": "Ana", "next_page_token": "2", "key": "A-1", "auth": {"tries": 3}}
    await assert_arrives(Plain(**data, inner=[data]), data | {"inner": [data]})
    urls = ["http://localhost:80/@ana", "postgres://ana:pw@localhost/db"]
    await assert_arrives(Plain(urls=urls), {"urls": [urls[0], "[left out]"]})


async def test_a_database_row_keeps_both_columns_of_one_name():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        rows = [database.execute(f"select 1 id, 2 {name}").fetchone() for name in ("n", "id")]
    await assert_arrives(rows, [{"id": 1, "n": 2}, {"id": 1, "id (2)": 2}])


async def test_one_odd_value_spoils_only_its_own_place():
    rows = [{"n": n, "tags": [n]} for n in range(2000)]
    odd, marked = ([*rows, {"tags": [it]}, *rows] for it in (object(), NO_FORM))
    await assert_arrives({"rows": odd}, {"rows": marked})


async def test_a_value_that_holds_itself_or_is_too_deep_gets_a_mark():
    shared, deep = [1], []
    loop = {"a": shared, "b": shared}
    loop["self"] = loop
    await assert_arrives(loop, {"a": [1], "b": [1], "self": "[a dict, which contains itself]"})
    for _ in range(400_000):  # newer Pythons go as deep as the stack allows
        deep = [deep]
    text = await content_of({"deep": deep, "n": 1})
    assert "nested too deeply" in text and text.endswith('"n":1}')


@pytest.mark.parametrize(
    "value", [range(10**15), np.broadcast_to(1, (10**6, 10**6))], ids=["range", "array"]
)
async def test_only_the_start_of_a_huge_value_is_converted(value):
    tracemalloc.start()
    try:
        text = await content_of(value, limits=Limits(tool_result_bytes=1000))
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20
    finally:
        tracemalloc.stop()
    assert text[1000:] == "\n[cut: the rest is past the limit tool_result_bytes]"


SCALARS = st.none() | st.booleans() | st.integers() | st.text(max_size=3) | st.dates()
KEY = SCALARS | st.sampled_from(["1", 1, "null", "true", "1 (2)"]) | st.tuples(SCALARS)
DATA = st.recursive(SCALARS, lambda it: st.lists(it) | st.dictionaries(KEY, it), max_leaves=20)


def leaves(value):
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in leaves(item)]
    return [value.isoformat() if isinstance(value, date) else value]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(DATA)
def test_no_value_is_lost_whatever_the_keys(data):
    agent = AgentSpec("agent", ModelCapabilities("model"), "none")
    assert leaves(strict_json(to_content([data], agent))) == leaves(data)


@pytest.mark.parametrize("wrap", [list, iter])
async def test_a_file_is_a_part_like_an_image(wrap):
    assert await content_of(PDF, takes=True) == (PDF,)
    parts = await content_of(wrap(["See\n", PDF, {"n": np.int8(1)}, Image(b"png")]), takes=True)
    assert parts == ("See\n", PDF, '{"n":1}', Image(b"png"))


async def test_a_file_that_cannot_be_shown_becomes_a_note():
    assert await content_of(PDF) == ("[the file bill.pdf, left out: this model takes none]",)
    [note] = await content_of(PDF, takes=True, limits=Limits(tool_result_bytes=7))
    assert note == "[the file bill.pdf of 8 bytes, cut: past the limit tool_result_bytes]"


def test_an_odd_result_imports_neither_numpy_nor_pandas():
    done = run_script("""
        import asyncio, sys
        from purra import Agent, tool
        from purra.testing import ScriptedModel, call
        get = tool(policy="read", name="get")(lambda: {None: range(2)})
        result = asyncio.run(Agent(ScriptedModel([call("get"), "ok"]), tools=[get]).invoke("go"))
        print(result.messages[2].text, {"numpy", "pandas"} & set(sys.modules))
    """)
    assert done.stdout == '{"null":[0,1]} set()\n'
