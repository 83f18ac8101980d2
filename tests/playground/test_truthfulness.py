"""In Chromium: what the page says is so, and nothing that a user has typed is lost."""

import json
import re
import subprocess
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.playground.page import button, chart, knob, run, set_knobs, text, tokens
from tests.scripted import scripted_model
from tests.server.test_several_models import Fleet
from tests.serving import serve
from trimtab import Knobs
from trimtab.local.drafts.policy import PassCosts

pytestmark = pytest.mark.peers
SCHEMA = '{"type": "string"}'


def run_copied_command(page):
    button(page, "Copy as code").click()
    expect(page.locator("#copy-notes")).to_contain_text("gave the text on the page")
    ran = subprocess.run(["sh", "-c", page.locator("#copy pre").text_content()], capture_output=True, check=True)
    page.get_by_label("Dialect").select_option("openai")  # The next time, it is this server's code again.
    button(page, "Close").click()
    choice = json.loads(ran.stdout)["choices"][0]
    return choice["message"]["content"] if "message" in choice else choice["text"]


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

    page.get_by_label("Preset").select_option("Same as the other side")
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
    page.get_by_label("Preset").select_option("Same as the other side")
    expect(knob(page, "max_output_tokens")).to_have_value("")


def test_a_pane_is_headed_by_the_knobs_that_really_differ(page):
    page.get_by_label("Compare").check()
    set_knobs(page, top_p=1, top_k=5)
    run(page)
    expect(page.locator(".pane .head .quiet")).to_have_text(["top_k 0", "top_k 5"])


def test_presets_keep_what_was_typed_and_can_be_undone(page):
    set_knobs(page, temperature=1.3, json_schema=SCHEMA, stop="END", dry_sequence_breakers='["x"]')
    menu = page.get_by_label("Preset")
    for key, temperature in (("ArrowDown", ""), ("ArrowDown", "0.8"), ("End", ""), ("ArrowUp", "0.75")):
        menu.press(key)
        expect(knob(page, "temperature")).to_have_value(temperature)
    for name, value in (("json_schema", SCHEMA), ("stop", "END"), ("dry_sequence_breakers", '["x"]')):
        expect(knob(page, name)).to_have_value(value)

    menu.select_option("Clear every knob")
    expect(knob(page, "json_schema")).to_have_value("")
    button(page, "Undo").click()
    expect(knob(page, "json_schema")).to_have_value(SCHEMA)
    expect(knob(page, "temperature")).to_have_value("1.3")
    expect(button(page, "Undo")).to_be_hidden()


def test_a_reply_is_added_once_and_only_to_the_chat_that_it_answers(page):
    page.get_by_label("Compare").check()
    run(page)
    page.get_by_label("Completion").check()
    expect(button(page, "Add to chat")).to_have_count(0)
    page.get_by_label("Chat", exact=True).check()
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


def test_one_of_several_models_is_chosen_and_everything_follows_it(visit):
    with ExitStack() as stack:
        page = visit(Fleet(stack, ["owner/a", "owner/b"], most_loaded=2, keep_alive=300).url)
        set_knobs(page, top_k=3)
        with page.expect_navigation():
            page.get_by_label("Model").select_option("owner/b")
        expect(knob(page, "top_k")).to_have_value("3")
        run(page)
        assert text(page) == run_copied_command(page) == "I am owner/b"
        tokens(page).nth(2).click()
        set_knobs(page, top_k=2)
        expect(page.locator("#chart-note")).to_contain_text("would still be drawn")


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
