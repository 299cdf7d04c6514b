import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ar_cli.output.sanitise import sanitise

BIDI = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
EVERY_CHARACTER = "".join(map(chr, range(0x110000)))


@pytest.mark.slow
def test_a_line_holds_only_printable_characters() -> None:
    assert sanitise(EVERY_CHARACTER).isprintable()


@pytest.mark.slow
def test_prose_holds_no_control_but_newline_and_tab() -> None:
    kept = set(sanitise(EVERY_CHARACTER, prose=True))
    assert {char for char in kept if unicodedata.category(char) in ("Cc", "Cs")} == {"\n", "\t"}
    assert not {char for char in kept if unicodedata.bidirectional(char) in BIDI}


def test_prose_keeps_the_worlds_writing() -> None:
    text = "naïve 退款\u3000\u05e9\u05dd \u0645\u06cc\u200c\u0631\u0648\u0645 👩\u200d💻 ❤\ufe0f"
    assert sanitise(text, prose=True) == text


@given(st.text())
@pytest.mark.slow
def test_json_keeps_its_value(text: str) -> None:
    assert json.loads(sanitise(json.dumps(text, ensure_ascii=False))) == text
