"""The `context` of /api/generate: a list of integers with which a client continues the conversation.

Ollama's holds token ids. This one holds the turns themselves, so that it needs no tokenizer, the chat template sees
real turns, and a user's text stays text. It is a version mark, and then JSON at three bytes to an integer, which
makes it about as long as the token ids would be.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

from trimtab.apis.reply import compact, encoded
from trimtab.core.messages import checked_messages
from trimtab.errors import bad_field
from trimtab.text.messages import Message

_VERSION_1 = 2**30 + 1  # Past any token id.
_WIDTH = 3


def write_context(turns: Sequence[Message]) -> list[int]:
    data = encoded(compact(turns))
    data += b" " * (-len(data) % _WIDTH)
    return [_VERSION_1, *(int.from_bytes(data[at : at + _WIDTH]) for at in range(0, len(data), _WIDTH))]


def read_context(context: Sequence[int]) -> list[Message]:
    if not context:
        return []
    try:
        if context[0] == _VERSION_1:
            return checked_messages(json.loads(b"".join(number.to_bytes(_WIDTH) for number in context[1:])))
    except (ValueError, OverflowError, RecursionError):
        pass
    raise bad_field("context", context, "must be the whole context of a reply from Trimtab; or leave it out")
