"""Malformed tools, older drafts, and slips in a schema."""

import base64
import json

import jsonschema_rs
import pytest

from purra import File, MemoryRepository, PurraError, Tool
from purra.core.values.schema_drafts import upgrade
from purra.testing import ScriptedModel, call
from tests.support import agent_of, by_turn
from tests.tools.mcp.support import Script, listed, page, said, use

DRAFT = "http://json-schema.org/draft-0{}/schema#".format
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
POSITIVE = {"type": "number", "minimum": 0, "exclusiveMinimum": True}
PAIR = {"type": "array", "items": [TEXT, INTEGER], "additionalItems": False}


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


def taking(a, **more):
    return {"type": "object", "properties": {"a": a}, **more}


def offer(script, schemas):
    """Tools named t0, t1 and so on, which are all granted."""
    tools = [{"name": f"t{n}", "inputSchema": schema} for n, schema in enumerate(schemas)]
    script.set(pages={"": page(*tools)})
    return script.tools(policies={tool["name"]: "read" for tool in tools})


async def test_a_malformed_tool_spoils_no_other(script):
    junk = [None, "tool", {}, {"name": 5}, {"name": "bare"}, {"name": "x", "inputSchema": [1]}]
    faults = {"annotations": "no", "outputSchema": {"type": 1}, "description": 5, "_meta": []}
    bad = [listed("bad") | {key: value} for key, value in faults.items()]
    first, last = page(*junk, listed("a"), nextCursor="2"), page(*bad, listed("act") | faults)
    script.set(pages={"": first, "2": last})
    async with script.tools(policies=dict.fromkeys(["a", "act", "bare"], "read")) as tools:
        assert [(await use(tools, tool.name)).text for tool in tools] == ["done"] * 3


# A schema, arguments that fit it, and arguments that do not.
SLIPS = [
    *((empty, {"a": 1}, None) for empty in (None, {}, [], True, "{}", {"type": None})),
    ({"type": "object", "properties": None, "required": None}, {}, None),
    ({"type": ["object", "null"], "properties": [], "required": {}}, {}, None),
    ({"properties": {"a": TEXT}, "required": ["a", "a"]}, {"a": "x"}, {}),
    (json.dumps(taking(TEXT, required="a")), {"a": "x"}, {}),
    (taking(TEXT | {"required": True, "description": None, "examples": "x"}), {"a": "x"}, {}),
    (taking(TEXT | {"required": False}, **{"$schema": DRAFT(3)}), {}, {"a": []}),
    ({"properties": {"a": "string", "required": ["a"]}}, {"a": "x"}, {}),
    (taking(POSITIVE), {"a": 1}, {"a": 0}),
    (taking(POSITIVE, required=[], **{"$schema": DRAFT(4)}), {"a": 1}, {"a": 0}),
    (taking({"maximum": 5, "exclusiveMaximum": False}), {"a": 5}, {"a": 6}),
    (taking(PAIR), {"a": ["x", 1]}, {"a": ["x", 1, 2]}),
    (taking({"items": [INTEGER, {"$ref": "#/properties/a/items/0"}]}), {}, {"a": [1, "x"]}),
    (taking({"$ref": "#p"}, definitions={"P": POSITIVE | {"id": "#p"}}), {"a": 1}, {"a": 0}),
    (taking({"$ref": "#/definitions/P"}, definitions={"P": POSITIVE}), {"a": 1}, {"a": 0}),
    (taking(TEXT | {"$id": "#/properties/a"}, dependencies={"a": ["b"]}), {}, {"a": "x"}),
    (taking({"type": ["Int", None], "minimum": "2"}), {"a": None}, {"a": 1}),
    (taking({"type": "any"}), {"a": [1]}, None),
    (taking(TEXT | {"pattern": "[", "maxLength": 1}), {"a": "x"}, {"a": "xx"}),
    ({"patternProperties": {"(": {}}, "additionalProperties": False}, {"a": 1}, None),
    ({"properties": {"id": TEXT, "type": {"const": None}}, "required": None}, {}, {"type": 1}),
]


async def test_slips_are_repaired_and_the_meaning_is_kept(script):
    async with offer(script, [schema for schema, _, _ in SLIPS]) as tools:
        for tool, (schema, fits, misfits) in zip(tools, SLIPS, strict=True):
            jsonschema_rs.Draft202012Validator(tool.parameters)
            assert tool.parameters["type"] == "object" and "$schema" not in tool.parameters
            assert (await use(tools, tool.name, **fits)).text == "done", schema
            assert misfits is None or (await use(tools, tool.name, **misfits)).is_error, schema
    assert len(script.calls) == len(SLIPS)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (5, "not a JSON object"),
        (TEXT, "its type is 'string'"),
        (taking({"type": "money"}), "at properties/a/type"),
        (taking({"$ref": "#/$defs/Gone"}), "/$defs/Gone"),
    ],
)
async def test_an_unusable_tool_is_named_with_the_cause(script, schema, cause):
    with pytest.raises(PurraError) as caught:
        await offer(script, [{}, schema]).__aenter__()
    assert caught.value.code == "invalid_schema"
    assert "'t1'" in caught.value.message and cause in caught.value.message


VALID = [
    taking(POSITIVE, id="urn:a", **{"$schema": DRAFT(4)}),
    taking(PAIR, dependencies={"a": ["b"]}, **{"$schema": DRAFT(7)}),
    taking({"$ref": "#/definitions/A"}, definitions={"A": {"type": "array"}}, required=[]),
]


async def test_a_run_that_was_stored_with_a_valid_schema_resumes(script):
    """Release 0.1 made each tool with the schema just as it was listed."""
    runs, model = MemoryRepository(), by_turn(call("t0", a=1), "ok")
    former = [
        Tool(lambda **_: "", name=f"t{n}", parameters=schema, policy="confirm")
        for n, schema in enumerate(VALID)
    ]
    async with agent_of(model, *former, repository=runs) as agent:
        run = await agent.submit("go")
        [pending] = (await run.wait()).pending
    offer(script, VALID)
    async with (
        script.tools(policies={tool.name: "confirm" for tool in former}) as tools,
        agent_of(model, *tools, repository=runs) as agent,
    ):
        assert [json.dumps(tool.parameters) for tool in tools] == list(map(json.dumps, VALID))
        run = await agent.resume(run.id)
        await run.approve(pending.call_id)
        assert (await run.result()).messages[2].text == "done"


@pytest.mark.parametrize("schema", VALID)
def test_an_upgraded_schema_takes_the_same_arguments(schema):
    before = json.dumps(schema)
    old, new = (
        jsonschema_rs.validator_for(schema),
        jsonschema_rs.Draft202012Validator(upgrade(schema)),
    )
    values = 0, 1, "x", [], ["x", 1], [1, "x"], ["x", 1, 2]
    for arguments in ({"a": a, **more} for a in values for more in ({}, {"b": 1})):
        assert new.is_valid(arguments) == old.is_valid(arguments)
    assert json.dumps(schema) == before and upgrade(upgrade(schema)) == upgrade(schema)


async def test_an_embedded_document_is_a_file_and_embedded_text_is_text(script):
    def blob(uri, data, **more):
        resource = {"uri": uri, "blob": base64.b64encode(data).decode(), **more}
        return {"type": "resource", "resource": resource}

    blocks = [
        blob("file:///bills/my%20bill.pdf?key=1", b"%PDF-1", mimeType="application/pdf"),
        blob("file:///scan", b"%PDF-2"),
        blob("file:///a.csv", b"a,b", mimeType="text/csv"),
        blob("file:///a.toml", b"a = 1", mimeType="application/toml"),
        blob("file:///a.zip", b"PK", mimeType="application/zip"),
    ]
    script.set(reply={"result": {"content": blocks}})
    model = ScriptedModel([call("act"), "ok"], files=True)
    async with script.tools() as tools, agent_of(model, *tools) as agent:
        assert (await agent.invoke("go")).messages[2].content == (
            File(b"%PDF-1", "application/pdf", name="my bill.pdf"),
            File(b"%PDF-2", "application/pdf", name="scan"),
            "[file:///a.csv]\na,b",
            "[file:///a.toml]\na = 1",
            "[application/zip data, left out]",
        )


async def test_the_2026_protocol_forbids_a_bad_header_but_spares_the_other_tools(script):
    hints = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    bad = listed("bad", a={"type": "array", "x-mcp-header": "A"})
    script.set(
        discover={"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}, **hints},
        pages={"": page(bad, {"name": "act"}, **hints)},
        reply=said("done", resultType="complete"),
    )
    async with script.tools() as tools:
        assert (await use(tools)).text == "done"
    with pytest.raises(PurraError, match=r"'bad'.*x-mcp-header"):
        await script.tools(policies={"bad": "read"}).__aenter__()
