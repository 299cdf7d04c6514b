"""Search by meaning, with embedders that work and embedders that do not."""

import asyncio
import math
import threading
from importlib.util import find_spec
from itertools import repeat

import pytest

from examples import minilm
from purra import PurraError
from purra.memory import LongTermMemory, meaning
from purra.testing.repository_suite.steps import refused
from tests.components import unavailable
from tests.support import forever

TOPICS = [("cat", "pet"), ("tea", "drink"), ("Oslo", "city")]


def vector(text):
    return [*(float(any(it in text for it in topic)) for topic in TOPICS), 0.1]


def plain(texts):
    return [vector(it) for it in texts]


async def asynchronous(texts):
    return plain(texts)


def generator(texts):
    for text in texts:
        assert threading.current_thread() is not threading.main_thread()
        yield iter(vector(text))


def with_numpy(texts):
    import numpy

    return numpy.array(plain(texts), dtype=numpy.float32)


def shorter(texts):
    return [it[1:] for it in plain(texts)]


class Embedder:
    """Records its texts, and passes them to a function that a test can change."""

    def __init__(self):
        self.function, self.texts = plain, []

    def __call__(self, texts):
        self.texts += texts
        return self.function(texts)


@pytest.fixture
def embed():
    return Embedder()


@pytest.fixture
async def memory(location, embed):
    async with LongTermMemory(location, embed=embed) as memory:
        yield memory


async def found(memory, question, owner="ann"):
    return [it.text for it in await memory.search(owner, question)]


async def add_without_vectors(location, texts, owner="ann"):
    async with LongTermMemory(location) as memory:
        return [await memory.add(owner, it) for it in texts]


async def test_each_kind_of_embedder_finds_what_shares_no_word(memory, embed):
    for embed.function in plain, asynchronous, generator, with_numpy:
        owner = embed.function.__name__
        for text in "cat", "tea", "Oslo":
            await memory.add(owner, text)
        assert (await found(memory, "pet", owner))[0] == "cat"
        assert (await found(memory, "drink", owner))[0] == "tea"
        assert sorted(await found(memory, "city", owner)) == ["Oslo", "cat", "tea"]
    assert embed.texts == ["cat", "tea", "Oslo", "pet", "drink", "city"] * 4


async def test_the_length_of_a_vector_does_not_count(memory, embed):
    for text, scale in ("cat", 1e-200), ("tea", 1e200):
        embed.function = lambda texts, scale=scale: [[it * scale for it in vector(texts[0])]]
        await memory.add("ann", text)
    assert await found(memory, "pet") == ["cat", "tea"]


def raising(error):
    def embed(texts):
        raise error

    return embed


def raising_late(texts):
    yield vector(texts[0])
    raise ValueError("secret")


async def awaiting_what_was_cancelled(texts):
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


FAULTS = {
    "an error": raising(ValueError("secret")),
    "a timeout of its own": raising(TimeoutError("secret")),
    "an error with our code": raising(PurraError("embedding_failed", "secret")),
    "an error with another code": raising(PurraError("closed", "secret")),
    "an error in a generator": raising_late,
    "a cancellation": awaiting_what_was_cancelled,
    "too few": lambda texts: plain(texts)[1:],
    "too many": lambda texts: repeat(vector("")),
    "NaN": lambda texts: [[math.nan, 1, 1, 1] for _ in texts],
    "infinity": lambda texts: [[math.inf, 1, 1, 1] for _ in texts],
    "zeros": lambda texts: [[0, 0, 0, 0] for _ in texts],
    "empty": lambda texts: [[] for _ in texts],
    "None": lambda texts: None,
    "one flat vector": lambda texts: vector(""),
    "strings": lambda texts: [["secret"] for _ in texts],
    "a response": lambda texts: {"secret": plain(texts)},
}


async def goes_on_by_words_and_recovers(memory, embed, owner, recover):
    await memory.add(owner, "cat")
    id = await memory.add(owner, "Oslo")
    await memory.update(owner, id, "tea")
    assert await found(memory, "cat", owner) == ["cat"]
    assert await found(memory, "pet", owner) == []
    recover()
    embed.function, embed.texts = plain, []
    assert await found(memory, "pet", owner) == ["cat", "tea"]
    assert await found(memory, "drink", owner) == ["tea", "cat"]
    assert sorted(embed.texts) == ["cat", "drink", "pet", "tea"]  # each vector is made once


async def test_a_failing_embedder_loses_nothing_and_its_words_are_not_logged(memory, embed, caplog):
    for fault, embed.function in FAULTS.items():
        caplog.clear()
        await goes_on_by_words_and_recovers(memory, embed, fault, lambda: None)
        assert caplog.text.count("falls back to keyword search") == 5, fault
        assert "secret" not in caplog.text, fault


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_an_embedder_that_hangs_is_given_up_on(tmp_path, embed, monkeypatch, caplog, kind):
    release = threading.Event()
    hanging = {"plain": lambda texts: release.wait(), "async": lambda texts: forever()}[kind]
    monkeypatch.setattr(meaning, "TIMEOUT_S", 0.01)
    try:
        async with LongTermMemory(tmp_path / "memory.db", embed=hanging) as memory:
            await memory.add("ann", "cat")
            assert await found(memory, "cat") == ["cat"]
    finally:
        release.set()
    assert caplog.text.count("gave no answer") == 2
    monkeypatch.undo()
    async with LongTermMemory(tmp_path / "memory.db", embed=embed) as memory:
        assert await found(memory, "pet") == ["cat"]


async def test_cancelling_an_add_is_not_taken_for_the_embedders_failure(location):
    called = asyncio.Event()

    async def embed(texts):
        called.set()
        await forever()

    async with LongTermMemory(location, embed=embed) as memory:
        adding = asyncio.create_task(memory.add("ann", "cat"))
        await called.wait()
        adding.cancel()
        await asyncio.wait([adding])
        assert adding.cancelled()
        assert await memory.list("ann") == []


def refusing(texts):
    if any("refused" in it for it in texts):
        raise ValueError("too long")
    return plain(texts)


async def test_one_refused_text_does_not_hold_up_the_rest(memory, embed, location):
    await add_without_vectors(location, ["cat", "tea", "refused", "Oslo"])
    embed.function = refusing
    assert sorted(await found(memory, "pet")) == ["Oslo", "cat", "tea"]
    assert "refused" in await found(memory, "Refused")


async def test_a_whole_batch_of_refused_texts_does_not_hold_up_the_rest(memory, embed, location):
    await add_without_vectors(location, ["cat", *["refused"] * 32])
    embed.function = refusing
    await found(memory, "pet")
    assert await found(memory, "pet") == ["cat"]


async def test_a_refused_text_is_named_once_and_is_tried_again_only_later(
    memory, embed, location, clock, caplog
):
    [id] = await add_without_vectors(location, ["refused cat"])
    embed.function = refusing
    assert await found(memory, "pet") == []
    embed.function, embed.texts = plain, []
    assert await found(memory, "pet") == []
    assert (embed.texts, caplog.text.count(id)) == (["pet"], 1)
    clock.skip(600)
    assert await found(memory, "pet") == ["refused cat"]


async def test_a_reembed_passes_over_the_texts_that_are_refused(memory, embed, location, caplog):
    ids = await add_without_vectors(location, ["refused", *["tea"] * 62, "cat", "refused"])
    await memory.add("bob", "Oslo")
    embed.function = lambda texts: [it[1:] for it in refusing(texts)]
    assert await memory.reembed() == 64
    assert [it for it in ids if it in caplog.text] == [ids[0], ids[-1]]
    assert await found(memory, "city", "bob") == ["Oslo"]


async def test_an_embedder_that_goes_down_is_not_asked_for_each_text(memory, embed, location):
    await add_without_vectors(location, ["cat", "tea", "Oslo", "juice"])
    calls = []

    def down_after_the_question(texts):
        calls.append(texts)
        return plain(texts) if len(calls) == 1 else None

    embed.function = down_after_the_question
    assert await found(memory, "tea") == ["tea"]
    assert len(calls) == 3
    embed.function = plain
    assert (await found(memory, "pet"))[0] == "cat"


async def test_a_repeated_key_does_not_reach_the_embedder(memory, embed):
    id = await memory.add("ann", "cat", key="k")
    embed.function = shorter
    assert await memory.add("ann", "cat", key="k") == id
    await memory.forget("ann", id=id)
    assert await memory.add("ann", "cat", key="k") == id
    assert embed.texts == ["cat"]


async def test_a_search_embeds_one_batch_and_only_of_its_owners_texts(memory, embed, location):
    await add_without_vectors(location, [f"note {n}" for n in range(34)])
    await add_without_vectors(location, ["cat"], "bob")
    await found(memory, "pet")
    assert sorted(embed.texts) == sorted(["pet", *(f"note {n}" for n in range(2, 34))])
    assert len(await memory.search("ann", "pet", limit=100)) == 34
    assert "cat" not in embed.texts


async def test_an_update_replaces_the_vector_even_without_an_embedder(memory, location):
    id = await memory.add("ann", "cat")
    await memory.add("ann", "cat and tea in Oslo")
    await memory.update("ann", id, "tea")
    assert (await found(memory, "drink"))[0] == "tea"
    async with LongTermMemory(location) as without:
        await without.update("ann", id, "Oslo")
    assert (await found(memory, "city"))[0] == "Oslo"


async def test_vectors_of_another_size_are_refused_until_a_reembed(memory, embed):
    id = await memory.add("ann", "tea")
    await asyncio.gather(*(memory.add("bob", it) for it in ["Oslo", *["tea"] * 33]))
    embed.function = shorter
    for call in memory.add("cy", "x"), memory.update("ann", id, "x"), memory.search("ann", "tea"):
        with pytest.raises(PurraError, match=r"3 numbers.* have 4.*reembed") as caught:
            await call
        assert caught.value.code == "vector_size_mismatch"
    assert await memory.reembed() == 35
    embed.texts = []
    assert await found(memory, "drink") == ["tea"]
    assert (await found(memory, "city", "bob"))[0] == "Oslo"
    assert embed.texts == ["drink", "city"]
    assert await memory.list("cy") == []


async def test_a_failing_reembed_raises_and_keeps_the_old_vectors(memory, embed):
    assert await memory.reembed() == 0
    for text in "cat", "tea":
        await memory.add("ann", text)
    embed.function = raising(ValueError("secret"))
    with pytest.raises(PurraError) as caught:
        await memory.reembed()
    assert caught.value.code == "embedding_failed"
    assert "secret" not in str(caught.value)
    embed.function = lambda texts: [[1], [1, 2]]
    with refused("vector_size_mismatch"):
        await memory.reembed()
    embed.function, embed.texts = plain, []
    assert await found(memory, "pet") == ["cat", "tea"]
    assert embed.texts == ["pet"]


@pytest.mark.parametrize("method", ["search", "reembed"])
async def test_a_vector_that_comes_after_an_update_or_a_forget_is_dropped(
    memory, embed, location, method
):
    changed, gone = await add_without_vectors(location, ["cat", "Oslo"])

    async def interrupted(texts):
        if "cat" in texts:
            async with LongTermMemory(location) as other:
                await other.update("ann", changed, "tea")
                await other.forget("ann", id=gone)
        return plain(texts)

    embed.function = interrupted
    if method == "search":
        assert await found(memory, "city") == ["tea"]
    else:
        await memory.reembed()
    # With a vector left of either, one of another size would be refused.
    embed.function = shorter
    assert await found(memory, "drink") == ["tea"]


async def test_a_memory_forgotten_while_its_update_is_embedded_stays_forgotten(memory, embed):
    id = await memory.add("ann", "cat")

    async def interrupted(texts):
        await memory.forget("ann", id=id)
        return plain(texts)

    embed.function = interrupted
    with refused("unknown_memory"):
        await memory.update("ann", id, "tea")
    assert await memory.list("ann") == []


@pytest.mark.slow
async def test_a_real_embedder_finds_a_paraphrase_that_shares_no_word(tmp_path):
    if not find_spec("onnxruntime"):
        unavailable("onnxruntime has no build for this Python")
    if not minilm.is_installed():
        unavailable("the embedder is not installed; `make embedder` downloads it (23 MB)")
    answers = {
        "Which foods make her ill?": "Peanuts give Ann a severe allergic reaction.",
        "What pet does she own?": "Ann adopted a beagle puppy.",
        "How does she commute?": "Ann rides a bicycle to the office.",
    }
    async with (
        LongTermMemory(tmp_path / "memory.db", embed=minilm.MiniLM()) as memory,
        LongTermMemory(tmp_path / "memory.db") as by_words,
    ):
        for text in *answers.values(), "Ann plays the violin.":
            await memory.add("ann", text)
        for question, answer in answers.items():
            assert await found(by_words, question) == []
            assert (await found(memory, question))[0] == answer
