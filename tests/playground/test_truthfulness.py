"""In Chromium: what the page says is so, and nothing that a user has typed is lost."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.playground.page import button, chart, knob, run, run_copied_command, set_knobs, text, tokens
from tests.scripted import scripted_model
from tests.serving import serve
from trimtab import Knobs
from trimtab.errors import GenerationError
from trimtab.local.drafts.policy import PassCosts

pytestmark = pytest.mark.peers
SCHEMA = '{"type": "string"}'


def test_the_code_first_offered_gives_the_text_on_the_page(visit):
    with scripted_model(None, preset=Knobs(top_k=2)) as model, serve(model) as url:
        page = visit(url)
        set_knobs(page, max_output_tokens=12)
        run(page)
        assert run_copied_command(page) == text(page)

        page.get_by_label("Completion").check()
        page.get_by_label("Preset").select_option("llamasharp")
        set_knobs(page, seed=-1)
        run(page)
        assert run_copied_command(page) == text(page)

        page.get_by_label("Compare").check()
        set_knobs(page, temperature=2)
        run(page)
        assert run_copied_command(page) == text(page, "B") != text(page, "A")

        set_knobs(page, temperature=1)
        button(page, "Copy as code").click()
        expect(page.locator("#copy-notes")).to_contain_text("have changed since the last run")


def test_a_comparison_sees_what_stops_and_choices_change(page, model):
    model.engine.reply = "Hello there world"
    difference = page.locator("#difference")
    set_knobs(page, stop="her")
    page.get_by_label("Compare").check()
    knob(page, "include_stop").check()
    run(page)
    assert (text(page, "A"), text(page, "B")) == ("Hello t", "Hello ther")
    expect(difference).to_have_text("First difference at token 2")

    button(page, "Same as the other side").click()
    set_knobs(page, stop="ere")
    run(page)
    expect(difference).to_have_text("First difference at token 2")

    set_knobs(page, stop="her", n=3)
    run(page)
    expect(difference).to_have_text("The first choice is the same, and B has 2 more.")


def test_a_comparison_finds_a_difference_in_a_later_choice(page):
    set_knobs(page, n=2, seed=1)
    run(page)
    first, second = (choice.text_content() for choice in page.get_by_role("listbox").all())
    only_in_second = next(sign for sign in second[3:] if sign not in first and sign.isalnum())
    page.get_by_label("Compare").check()
    set_knobs(page, stop=only_in_second)
    run(page)
    page.get_by_role("button", name=re.compile(r"First difference at token \d+ of choice 2")).click()
    expect(page.get_by_label("Tokens of A, choice 2").locator(".parting[aria-selected]")).to_have_count(1)


def test_same_as_the_other_side_unsets_what_that_side_has_unset(page):
    page.get_by_label("Compare").check()
    page.get_by_label("A", exact=True).check()
    button(page, "Unset max_output_tokens").click()
    page.get_by_label("B", exact=True).check()
    button(page, "Same as the other side").click()
    expect(knob(page, "max_output_tokens")).to_have_value("")


def test_a_pane_is_headed_by_the_knobs_that_really_differ(page):
    page.get_by_label("Compare").check()
    set_knobs(page, top_p=1, top_k=5)
    run(page)
    expect(page.locator(".pane .head .quiet")).to_have_text(["top_k 0", "top_k 5"])


def test_presets_keep_what_was_typed_and_can_be_undone(page):
    set_knobs(page, temperature=1.3, json_schema=SCHEMA, stop="END", dry_sequence_breakers='["x"]')
    menu = page.get_by_label("Preset")
    for key, temperature in (("ArrowDown", ""), ("ArrowDown", "0.8"), ("End", "0.75"), ("ArrowUp", "0.8")):
        menu.press(key)
        expect(knob(page, "temperature")).to_have_value(temperature)
    for name, value in (("json_schema", SCHEMA), ("stop", "END"), ("dry_sequence_breakers", '["x"]')):
        expect(knob(page, name)).to_have_value(value)

    button(page, "Clear every knob").click()
    expect(knob(page, "json_schema")).to_have_value("")
    button(page, "Undo").click()
    expect(knob(page, "json_schema")).to_have_value(SCHEMA)
    expect(knob(page, "temperature")).to_have_value("1.3")
    expect(button(page, "Undo")).to_be_hidden()


@pytest.mark.parametrize("reset", ["Clear every knob", "Same as the other side"])
def test_a_preset_does_not_bring_back_what_was_cleared(page, reset):
    page.get_by_label("Compare").check()
    set_knobs(page, stop="END", regex="[a-z]+")
    button(page, reset).click()
    page.get_by_label("Preset").select_option("llamacpp")
    expect(knob(page, "top_k")).to_have_value("40")
    expect(knob(page, "stop")).to_have_value("")
    expect(knob(page, "regex")).to_have_value("")
    button(page, "Undo").click()
    expect(knob(page, "regex")).to_have_value("[a-z]+")


def test_the_seed_is_cleared_and_restored_for_both_sides(page):
    set_knobs(page, seed=5)
    page.get_by_label("Compare").check()
    for press, seed in (("Clear every knob", ""), ("Undo", "5")):
        button(page, press).click()
        for side in "AB":
            page.get_by_label(side, exact=True).check()
            expect(knob(page, "seed")).to_have_value(seed)


def test_the_chart_obeys_the_knobs_on_show_whichever_side_its_token_is_of(page):
    kept = page.locator("#chart tbody tr:not(.cut)")
    run(page)
    tokens(page).nth(2).click()
    page.get_by_label("Compare").check()
    set_knobs(page, top_k=5)
    expect(kept).to_have_count(5)

    run(page)
    tokens(page, "B").nth(2).click()
    page.get_by_label("A", exact=True).check()
    set_knobs(page, top_k=2)
    expect(kept).to_have_count(2)
    page.get_by_label("B", exact=True).check()
    expect(page.locator("#chart-note")).to_contain_text("As generated")
    page.get_by_label("Compare").uncheck()
    tokens(page, "B").nth(1).click()
    set_knobs(page, top_k=3)
    expect(kept).to_have_count(3)
    expect(page.locator("#chart-title")).to_have_text("Candidates for token 2 of B")
    expect(page.locator("#chart-note")).to_contain_text("with A's knobs")


def test_code_is_not_said_to_give_the_text_of_a_run_that_did_not_finish(page, model):
    def expect_note(words):
        button(page, "Copy as code").click()
        expect(page.locator("#copy-notes")).to_contain_text(words)
        button(page, "Close").click()

    model.engine.delay = 0.05
    set_knobs(page, max_output_tokens=900)
    button(page, "Run").click()
    expect(tokens(page).first).to_be_visible()
    expect_note("only the start of its text")
    button(page, "Stop").click()
    expect(page.locator(".pane .foot")).to_contain_text("stopped")
    expect_note("only the start of its text")
    model.engine.fault = lambda call: call.tokens and GenerationError("the cache is full")
    run(page)
    expect_note("which failed")


def test_each_choice_has_its_own_ending_and_is_added_to_the_chat_by_itself(page):
    set_knobs(page, n=2, seed=1)
    run(page)
    first, second = page.get_by_role("listbox").all_text_contents()
    set_knobs(page, stop=next(sign for sign in second[3:] if sign not in first + second[:3] and sign.isalnum()))
    run(page)
    expect(page.locator(".closing")).to_have_text(["cut at the length limitAdd to chat", "Add to chat"])
    stopped = "".join(page.get_by_label("Tokens of A, choice 2").locator(".token:not(.ending)").all_text_contents())
    button(page, "Add to chat").last.click()
    expect(page.get_by_label("Message 2", exact=True)).to_have_value(stopped)
    assert second.startswith(stopped)


def test_a_double_click_removes_one_message_and_undo_puts_it_back(page):
    for number in (2, 3, 4):
        button(page, "Add a message").dblclick()
        page.get_by_label(f"Message {number}", exact=True).fill(f"text {number}")
    button(page, "Remove message 2").dblclick()
    expect(page.locator(".message")).to_have_count(3)
    button(page, "Remove message 2").click()
    page.get_by_label("Message 1", exact=True).fill("edited since")
    button(page, "Undo remove").click()
    button(page, "Undo remove").click()
    expect(button(page, "Undo remove")).to_be_hidden()
    assert [message["content"] for message in run(page)["messages"]] == ["edited since", "text 2", "text 3", "text 4"]


def test_a_last_message_of_the_assistants_is_continued_or_answered_as_chosen(page, model):
    model.engine.reply = "Hello there world"
    continuing = page.get_by_label("Continue the final message")
    expect(continuing).to_be_hidden()
    button(page, "Add a message").click()
    page.get_by_label("Message 2", exact=True).fill("Hello")
    for continues, reply in ((False, "Hello there world"), (True, " there world")):
        continuing.set_checked(continues)
        run(page)
        assert text(page) == run_copied_command(page) == reply
        expect(page.locator(".pane .note")).to_have_count(0)
    button(page, "Add to chat").click()
    expect(page.get_by_label("Message 2", exact=True)).to_have_value("Hello there world")
    expect(page.locator(".message")).to_have_count(3)


def test_indent_changes_nothing_but_blanks(page):
    schema = {"const": {"2": 1234567890123456789, "1": [1.0, {}, [], None], 'a, "b": {\\': "[ ]"}}
    set_knobs(page, json_schema=json.dumps(schema))
    for _ in range(2):
        button(page, "Indent").click()
        expect(knob(page, "json_schema")).to_have_value(json.dumps(schema, indent=2))


def test_no_step_is_said_to_be_on_or_off_while_there_is_an_error(page):
    note = page.locator("#order p")
    expect(note).to_contain_text("No step is on")
    set_knobs(page, top_k=5, temperature=-1)
    expect(note).to_contain_text("not known")
    page.reload()
    expect(page.locator("#knob-temperature-fault")).not_to_be_empty()
    expect(note).to_contain_text("not known")
    set_knobs(page, temperature=1)
    expect(page.locator("#order li span")).to_have_text(["top_k"])
    expect(note).to_be_empty()
    set_knobs(page, temperature=0)
    expect(note).to_contain_text("takes the best token")


def test_a_check_that_hangs_is_told_of_and_stopped_and_holds_up_no_later_run(page, model):
    answering = False
    page.route("**/playground/check", lambda route: answering and route.continue_())
    button(page, "Run").click()
    expect(page.get_by_text("Waiting for the server, which")).to_be_visible()
    answering = True
    button(page, "Stop").click()
    expect(page.get_by_text("Waiting for the server, which")).to_be_hidden()
    assert not model.engine.evaluated()
    run(page)
    expect(tokens(page)).to_have_count(12)


def test_a_reply_is_added_once_and_only_to_the_chat_that_it_answers(page):
    page.get_by_label("Compare").check()
    run(page)
    page.get_by_label("Completion").check()
    expect(button(page, "Add to chat")).to_have_count(0)
    expect(page.get_by_text("to an earlier prompt").first).to_be_visible()
    page.get_by_label("Chat", exact=True).check()
    expect(page.get_by_text("to an earlier prompt").first).to_be_hidden()
    button(page, "Add to chat").first.dblclick()
    expect(button(page, "Add to chat")).to_have_count(0)
    expect(page.locator(".message")).to_have_count(3)


def test_a_double_click_or_a_held_key_runs_once(page, model):
    model.engine.delay = 0.02
    button(page, "Run").dblclick()
    expect(page.locator(".pane .foot")).to_contain_text("12 tokens")
    set_knobs(page, max_output_tokens=13)
    button(page, "Run").focus()
    page.keyboard.down("Enter")
    page.keyboard.down("Enter")
    page.keyboard.up("Enter")
    expect(page.locator(".pane .foot")).to_contain_text("13 tokens")


def test_a_token_past_the_new_end_is_not_said_to_be_drawn(page, model):
    model.engine.reply = "Hello there world"
    note = page.locator("#chart-note")
    run(page)
    tokens(page).nth(2).click()
    set_knobs(page, stop="the")
    expect(note).to_contain_text("would end before this token, at the stop 'the'")
    set_knobs(page, stop="world")
    expect(note).to_contain_text("would still be drawn")
    set_knobs(page, max_output_tokens=2)
    expect(note).to_contain_text("would end before this token, at the length limit")


def test_parts_of_a_character_show_their_bytes(page, model):
    model.engine.reply = "雨"
    run(page)
    assert text(page) == "雨"
    for index, label in enumerate(["<E9>", "<9B>", "<A8>"]):
        tokens(page).nth(index).click()
        expect(page.locator("#chart tr.drawn th")).to_have_text(label)
        expect(page.locator("#chart mark")).to_have_text(label)
        assert "�" not in "".join(chart(page))


@pytest.mark.parametrize("height", [568, 740])
def test_a_phones_chart_opens_with_its_headings_in_sight(page, height):
    page.set_viewport_size({"width": 360, "height": height})
    page.get_by_label("Preset").select_option("llamasharp")
    set_knobs(page, seed=1, temperature=5)
    run(page)
    tokens(page).nth(3).click()
    assert page.locator("#chart-rows").evaluate("rows => rows.scrollTop") > 0  # The drawn token is far down.
    for part in ("#chart-title", "#chart-lower", "#chart thead", "#chart tr.drawn", "#chart-note"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.9)


def test_the_page_notices_that_the_server_is_back(page):
    run(page)
    tokens(page).nth(2).click()
    page.context.set_offline(True)
    try:
        set_knobs(page, top_k=2)
        button(page, "Copy as code").click()
        expect(page.get_by_text("the server cannot be reached")).to_have_count(3)
    finally:
        page.context.set_offline(False)
    expect(page.get_by_text("the server cannot be reached")).to_have_count(0)
    expect(page.locator("#chart tbody tr:not(.cut)")).to_have_count(2)
    expect(page.locator("#copy pre")).to_contain_text('"top_k": 2')


def test_the_drafts_acceptance_is_the_servers_own_count(visit, monkeypatch):
    monkeypatch.setattr(PassCosts, "seconds", lambda self, rows: 1.0)
    with scripted_model("@abcdefghijXlmnopq") as model, serve(model) as url:
        page = visit(url)
        page.get_by_label("Message 1", exact=True).fill("abcdefghijklmnopq")
        set_knobs(page, n=2)
        run(page)
        metrics = dict(
            re.findall(r"^trimtab_(\w+)_tokens_total (\d+)", page.request.get(f"{url}/metrics").text(), re.M)
        )
        assert int(metrics["accepted_draft"]) > 10
        counts = f"{metrics['accepted_draft']} of {metrics['drafted']} drafted tokens accepted"
        expect(page.locator(".pane .foot")).to_contain_text(counts)
