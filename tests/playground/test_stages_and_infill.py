"""In a browser: a model that reasons, and one that fills in."""

import pytest
from playwright.sync_api import expect

from tests.playground.page import button, knob, run, run_copied_command, set_knobs, text, tokens
from tests.scripted import THINKING_CHATML, scripted_model
from tests.serving import serve
from trimtab.infill import load_template

pytestmark = pytest.mark.peers


@pytest.fixture
def thinker(visit):
    reply = ["<think>", "Hm", "</think>", "Yes"]
    with scripted_model(reply, chat_template=THINKING_CHATML) as model, serve(model) as url:
        yield visit(url)


def test_reasoning_is_set_apart_and_only_the_answer_joins_the_chat(thinker):
    run(thinker)
    assert text(thinker) == "HmYes"
    assert "".join(thinker.locator(".token.reasoning").all_text_contents()) == "Hm"
    button(thinker, "Add to chat").click()
    expect(thinker.get_by_label("Message 2", exact=True)).to_have_value("Yes")


def test_a_stages_knobs_and_steps_apply_to_its_tokens_alone(thinker):
    stage = thinker.locator("#stage select")
    steps = thinker.locator("#order li span")
    kept = thinker.locator("#chart tbody tr:not(.cut)")
    stage.select_option("reasoning")
    set_knobs(thinker, top_k=3)
    expect(steps).to_have_text(["top_k"])
    assert run(thinker)["reasoning_top_k"] == 3
    tokens(thinker).get_by_text("m", exact=True).click()
    expect(kept).to_have_count(3)
    set_knobs(thinker, top_k=2)
    expect(kept).to_have_count(2)

    stage.select_option("answer")
    expect(steps).to_have_count(0)
    tokens(thinker).get_by_text("e", exact=True).click()
    expect(kept).to_have_count(10)
    set_knobs(thinker, top_k=4)
    expect(kept).to_have_count(4)


def test_a_stages_knobs_are_never_out_of_sight_and_a_preset_resets_them(thinker):
    thinker.locator("#stage select").select_option("reasoning")
    set_knobs(thinker, temperature=2, stop="x")
    thinker.reload()
    expect(thinker.locator("#stage")).to_contain_text("reasoning_temperature, reasoning_stop")
    button(thinker, "Run").click()
    button(thinker, "reasoning_stop").click()
    expect(knob(thinker, "stop")).to_be_focused()
    expect(thinker.locator("#knob-stop-fault")).to_contain_text("applies to the answer only")
    set_knobs(thinker, stop="")
    thinker.get_by_label("Preset").select_option("Default sampling")
    assert "reasoning_temperature" not in run(thinker)


def test_a_reply_that_is_cut_while_it_reasons_says_so(thinker):
    set_knobs(thinker, max_output_tokens=2)
    run(thinker)
    expect(thinker.locator(".closing")).to_have_text("cut at the length limit, before any answer")


def test_an_infill_goes_through_the_models_template_and_is_charted_and_copied(visit, tmp_path):
    template = tmp_path / "infill.toml"
    template.write_text(
        'markers = { prefix = "<|fim_prefix|>", suffix = "<|fim_suffix|>" }\n'
        'layout = "<suffix>{suffix}<prefix>{prefix}"\n'
    )
    with scripted_model("sum(xs)", infill=True, infill_template=load_template(template)) as model, serve(model) as url:
        page = visit(url)
        page.get_by_label("Infill").check()
        page.get_by_label("Text before the gap").fill("total = ")
        page.get_by_label("Text after the gap").fill("\nprint(total)")
        run(page)
        seen = bytes(token for call in model.engine.calls for token in call.tokens if token < 256).decode()
        assert seen.startswith("\nprint(total)total = ")
        assert text(page) == run_copied_command(page) == "sum(xs)"
        tokens(page).nth(2).click()
        set_knobs(page, banned_tokens=ord("m"))
        expect(page.locator("#chart-note")).to_contain_text("would be drawn, and not m")


def test_infill_on_a_model_without_a_template_says_what_is_needed(visit):
    with scripted_model() as model, serve(model) as url:
        page = visit(url)
        page.get_by_label("Infill").check()
        expect(page.locator("#faults")).to_contain_text("--infill-template")
