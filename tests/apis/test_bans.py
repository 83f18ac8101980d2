"""How a request's bans meet the server's."""

import numpy as np
import pytest

from tests.apis.conftest import wired
from trimtab import Knobs


@pytest.mark.parametrize(
    ("path", "fields", "text"),
    [
        ("/v1/completions", {"logit_bias": {"66": -100}}, "C"),
        ("/completion", {"logit_bias": [[66, False]]}, "C"),
        ("/completion", {"ignore_eos": True}, "B"),
        ("/v1/completions", {"banned_tokens": [66]}, "A"),
        ("/v1/completions", {"logit_bias": {"66": -100}, "banned_tokens": [67]}, "A"),
        ("/v1/completions", {"banned_tokens": [67], "logit_bias": {"66": -100}}, "A"),
    ],
)
def test_only_banned_tokens_itself_lifts_the_servers_bans(path, fields, text):
    with wired(preset=Knobs(banned_tokens=[65], max_tokens=1, temperature=0)) as wire:
        wire.engine.logits = lambda tokens: np.roll(-np.arange(len(wire.tokenizer)), 65)  # A is best, then B.
        reply = wire.reply(path, fields, prompt="Say:")
    assert (reply.get("content") or reply["choices"][0]["text"]) == text
