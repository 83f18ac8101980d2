"""A prompt past the context is counted truly, or is said to be uncounted."""

from tests.apis.wire import Wire

COUNT = "/v1/messages/count_tokens"


def asking(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}


def test_the_count_and_the_error_give_the_true_length(smol, smol_url):
    with Wire(smol_url) as wire:
        tokens = wire.reply(COUNT, asking("word"))["input_tokens"] + 34_000
        long = asking("word" + " word" * 34_000)
        assert wire.reply(COUNT, long)["input_tokens"] == tokens
        assert f"prompt is too long: {tokens} tokens > {smol.context}" in wire.refusal("/v1/messages", long)
        error = wire.send_json("/completion", {"prompt": " word" * 34_000}).json()["error"]
        assert error["n_prompt_tokens"] == 34_000


def test_a_huge_prompt_is_said_to_be_at_least_so_long(wire):
    huge = "a" * 2**21
    for path in (COUNT, "/v1/messages", "/v1/chat/completions"):
        message = wire.refusal(path, asking(huge))
        assert "at least" in message
        assert message.count(str(len(huge) // wire.tokenizer.longest_piece)) == 1
    assert "n_prompt_tokens" not in wire.send_json("/completion", {"prompt": huge}).json()["error"]
