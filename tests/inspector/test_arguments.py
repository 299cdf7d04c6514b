"""Arguments are shown with nothing hidden, and come back from an edit as they were."""

import html
import json
import re
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ar_cli.output.sanitise import sanitise
from purra import PurraError
from purra.inspector.acting.edits import read_edited
from purra.inspector.arguments import as_markup, as_text

texts = st.text(st.characters() | st.sampled_from('\\"nu0<>&\r\n\u202e\u200b\ufe0f'), max_size=12)
values = st.recursive(
    st.none() | st.integers(-(10**40), 10**40) | st.floats(-1e300, 1e300) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.dictionaries(texts, values, max_size=3))
def test_what_is_shown_reads_back_as_it_was(arguments):
    text = as_text(arguments)
    assert json.dumps(read_edited(text)) == json.dumps(arguments)
    assert text.replace("\n", "").isprintable()
    bare = re.sub(
        r'</span>\n|</?(mark|bdi|span)( dir="ltr"| class="break")?>', "", as_markup(arguments)
    )
    assert "<" not in bare and html.unescape(bare) == text


def test_the_page_and_the_terminal_take_the_same_characters_for_invisible():
    codes = [*range(0x80, 0xD800), *range(0xE000, 0x20000), *range(0xE0000, 0xE0200)]
    text = "".join(map(chr, [0x7F, *codes, sys.maxunicode]))
    assert as_text(text) == f'"{sanitise(text)}"'


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"amount": 1234567890.123456789012}', "would become 1234567890.1234567"),
        ('{"amount": 1e-999999999999999999999999}', "would become 0.0"),
        ('{"amount": 1e999}', "out of range|would become inf"),
        ('{"amount": 1, "amount": 900}', "given twice"),
        ('{"amount": NaN}', "not valid JSON"),
        ('{"amount": ' + "9" * 5000 + "}", "not valid JSON"),
        ("null", "must be a JSON object"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(8),
)
def test_an_edit_that_would_not_mean_what_it_says_is_refused(text, problem):
    with pytest.raises(PurraError, match=problem) as raised:
        read_edited(text)
    assert raised.value.code == "invalid_argument"
