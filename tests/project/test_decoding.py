"""The one place where the bytes of a user's file become text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcbench.decoding import decode


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")))
def test_valid_utf8_is_never_taken_for_anything_else(text):
    assert decode(text.encode()).text == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["µs", "name: café\n", "Größe;Zeit (µs)\n1;3 €\n"])
def test_short_texts_come_back_with_a_codec_that_reads_them(text, encoding):
    data = text.encode(encoding)
    decoded = decode(data)
    assert decoded.text == data.decode(decoded.codec) == text


def test_an_empty_file_is_read_in_silence(caplog):
    assert decode(b"").text == ""
    assert not caplog.records


@pytest.mark.parametrize("data", [b"PK\3\4\0\0", "gpus,time".encode("utf-16-le")])
def test_what_is_not_text_is_refused_with_the_remedy(data):
    with pytest.raises(ValueError, match=r"not a text file .* save it as UTF-8"):
        decode(data)
