"""Files that describe a format or an infill template."""

from functools import partial

import pytest

from trimtab import RequestError
from trimtab.text.files import read_description
from trimtab.text.formats.description import ChatFormat
from trimtab.text.infill.registry import load_template

read_chat_format = partial(read_description, shape=ChatFormat)


@pytest.mark.parametrize(
    ("read", "name", "text", "message"),
    [
        (read_chat_format, "a.json", '{"answer": "A", "answer": "B"}', "answer: appears twice, as 'A' and 'B'"),
        (read_chat_format, "a.json", '{"reasoning": {"open": "A", "open": "B", "close": "C"}}', "open: appears twice"),
        (read_chat_format, "a.toml", 'answer = "A"\nanswer = "B"\n', "line 2"),
        (load_template, "a.json", '{"layout": "A", "layout": "B"}', "layout: appears twice"),
    ],
)
def test_a_repeated_key_is_refused(tmp_path, read, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(RequestError, match=f"{name}: .*{message}"):
        read(tmp_path / name)
