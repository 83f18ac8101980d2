"""What drafts add to the wire: a prediction, and their counts."""

import pytest

import trimtab
from tests.apis.conftest import wired
from tests.apis.wire import ASK, values_of

TEXT = "one two three four five six seven"


@pytest.fixture(scope="module")
def drafting():
    with wired(reply=TEXT) as wire:
        yield wire


@pytest.mark.parametrize("content", [f"{TEXT}!!", [{"type": "text", "text": text} for text in (TEXT, "!!")]])
def test_a_predictions_tokens_are_counted_over_all_choices(drafting, content):
    prediction = {"type": "content", "content": content}
    for path, prompt in (("/v1/chat/completions", {"messages": ASK}), ("/v1/completions", {"prompt": "Say:"})):
        reply = drafting.reply(path, prompt, prediction=prediction, n=2, max_tokens=99)
        counts = reply["usage"]["completion_tokens_details"]
        assert (counts["accepted_prediction_tokens"], counts["rejected_prediction_tokens"]) == (2 * len(TEXT), 4)
        assert "warnings" not in reply


def test_a_prediction_is_passed_on_or_is_a_mild_loss():
    body = {"messages": ASK, "prediction": {"type": "content", "content": "a"}}
    assert trimtab.translate(body, "openai", "openai").body["prediction"] == body["prediction"]
    assert [loss[:2] for loss in trimtab.translate(body, "openai", "vllm").losses] == [("prediction", "approximate")]


def test_llama_cpps_timings_count_drafts(drafting):
    [timings] = values_of("timings", drafting.reply("/completion", prompt=f"{TEXT}. Again:", temperature=0))
    assert 0 < timings["draft_n_accepted"] <= timings["draft_n"]
    with wired(draft="off") as plain:
        assert "draft_n" not in plain.reply("/completion", prompt="a")["timings"]
