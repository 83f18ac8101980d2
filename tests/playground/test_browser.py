"""The playground in real Chromium."""

import json
import re

import httpx
import pytest
from playwright.sync_api import expect

from tests.gateway.stand_in import Reply, StandIn
from tests.playground.page import button, chart, knob, run, set_knobs, text, tokens
from tests.serving import serve
from trimtab.errors import GenerationError
from trimtab.knobs import KNOBS
from trimtab.local.snapshots import SnapshotStore
from trimtab.server.access import Access
from trimtab.server.gateway import Gateway

pytestmark = pytest.mark.peers


def test_a_slider_redraws_the_real_models_chart_without_generating(smol_url, visit):
    page = visit(smol_url)
    set_knobs(page, max_output_tokens=8, seed=3, top_k=4)
    body = run(page)
    plain = httpx.post(f"{smol_url}/v1/chat/completions", json=body | {"stream": False}, timeout=60).json()
    assert text(page) == plain["choices"][0]["message"]["content"]
    tints = tokens(page).evaluate_all("nodes => nodes.map(node => getComputedStyle(node.lastChild).background)")
    assert len(set(tints)) > 3

    tokens(page).nth(5).click()
    expect(page.locator("#chart tr", has_text="cut by top_k")).to_have_count(6)
    generated = chart(page)
    page.get_by_label("top_k slider").press("ArrowRight")
    expect(page.locator("#chart tr", has_text="cut by top_k")).to_have_count(5)
    expect(page.locator("#chart-note")).to_contain_text("as they are now")
    set_knobs(page, stop="unrelated", top_k=4)
    expect(page.locator("#chart tr", has_text="cut by top_k")).to_have_count(6)
    assert chart(page) == generated
    fetched = page.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
    assert sum("/v1/" in url for url in fetched) == 1

    page.locator("#chart-steps button", has_text="model").click()
    expect(page.locator("#chart tr.cut")).to_have_count(0)


def test_every_knob_has_a_control_whose_typing_reaches_the_request(page):
    assert page.locator(".knob").count() == len(KNOBS) - 1  # The order has its list.
    set_knobs(page, temperature=".5", seed=2**63 - 1, stop="\\n\\n\nUser:", banned_tokens="1 2,3")
    set_knobs(page, logit_bias='{"65": 2}', regex="[A-Z]+")
    knob(page, "penalize_prompt").uncheck()
    knob(page, "logprobs_mode").select_option("processed")
    wanted = {"temperature": 0.5, "seed": 2**63 - 1, "stop": ["\n\n", "User:"], "banned_tokens": [1, 2, 3]}
    wanted |= {"logit_bias": {"65": 2}, "regex": "[A-Z]+", "penalize_prompt": False, "logprobs_mode": "processed"}
    assert wanted.items() <= run(page).items()
    expect(button(page, f"seed {2**63 - 1}")).to_be_visible()

    page.reload()
    expect(knob(page, "stop")).to_have_value("\\n\\n\nUser:")
    button(page, "Unset temperature").click()
    assert "temperature" not in run(page)


def test_each_fault_stands_beside_its_control_and_nothing_runs(page, model):
    set_knobs(page, temperature=-1, top_k="1.5", banned_tokens="x")
    expect(page.locator("#knob-temperature-fault")).to_have_text("must be a number ≥ 0")
    expect(page.locator("#knob-top_k-fault")).to_have_text("must be an integer ≥ 0")
    expect(knob(page, "banned_tokens")).to_have_attribute("aria-invalid", "true")
    page.locator("summary", has_text="Tokens").click()
    button(page, "Run").click()
    button(page, "banned_tokens").click()
    expect(page.locator("#knob-banned_tokens")).to_be_focused()
    expect(button(page, "Run")).to_be_visible()
    assert not model.engine.evaluated()

    set_knobs(page, temperature=0, top_k=5, banned_tokens="")
    expect(page.locator("#faults")).to_be_empty()
    expect(page.locator("#advice")).to_contain_text("top_k does nothing")


def test_the_schema_editor_checks_as_one_types(page):
    set_knobs(page, seed=1, max_output_tokens=200, json_schema='{"type": "object",}')
    expect(page.locator("#knob-json_schema-fault")).to_contain_text("line 1 column")
    set_knobs(page, json_schema='{"type": "nonsense"}')
    expect(page.locator("#knob-json_schema-fault")).to_contain_text("nonsense")
    button(page, "Unset json_schema").click()
    button(page, "Start from an example").click()
    run(page)
    assert json.loads(text(page))["mood"] in ("calm", "stormy")


def test_a_presets_steps_reorder_by_key_button_and_drag(page):
    steps = page.locator("#order li span")
    page.get_by_label("Preset").select_option("llamacpp")
    expect(knob(page, "top_k")).to_have_value("40")
    expect(steps).to_have_text(["top_k", "top_p", "min_p", "temperature"])
    page.locator("[data-step=temperature]").press("ArrowUp")
    page.keyboard.press("ArrowUp")
    expect(steps).to_have_text(["top_k", "temperature", "top_p", "min_p"])
    button(page, "Move top_k down").click()
    expect(steps).to_have_text(["temperature", "top_k", "top_p", "min_p"])
    page.locator("[data-step=min_p]").drag_to(page.locator("[data-step=top_k]"))
    expect(steps).to_have_text(["temperature", "min_p", "top_k", "top_p"])
    run(page)
    tokens(page).first.click()
    ran = [re.compile(f"^{name} ") for name in ("model", "temperature", "min_p", "top_k", "top_p")]
    expect(page.locator("#chart-steps button")).to_have_text(ran)


def test_two_settings_share_a_seed_and_their_first_difference_is_marked(page):
    set_knobs(page, top_k=8)
    page.get_by_label("Compare").check()
    run(page)
    expect(page.locator("#difference")).to_have_text("Both settings gave the same text.")

    set_knobs(page, seed=1)
    run(page)
    first = tokens(page).all_text_contents()
    at = next(at for at in range(3, len(first)) if len(first[at]) == 1 and first[at] not in first[:at])
    set_knobs(page, banned_tokens=ord(first[at]))
    run(page)
    assert tokens(page).all_text_contents() == first
    for side in "AB":
        expect(tokens(page, side).nth(at)).to_contain_class("parting")
    expect(page.locator(".parting")).to_have_count(2)
    button(page, f"First difference at token {at + 1}").click()
    expect(page.locator("#chart tr.cut")).to_contain_text(["cut by banned"])
    tokens(page).first.click()
    expect(knob(page, "banned_tokens")).to_have_value("")  # The panel follows the chosen token's side.
    button(page, "Same as the other side").click()
    expect(knob(page, "banned_tokens")).to_have_value(str(ord(first[at])))


def test_the_keyboard_alone_runs_and_walks_the_tokens(page, model):
    model.engine.reply = "Hello there world"
    page.get_by_label("Message 1", exact=True).press("Control+Enter")
    expect(page.locator(".ending")).to_be_visible()
    button(page, "Copy as code").press("Tab")
    for key, token in (("Home", "Hello"), ("ArrowRight", "·there"), ("End", "<|im_end|>"), ("ArrowLeft", "·world")):
        page.keyboard.press(key)
        expect(page.locator("#chart tr.drawn th")).to_have_text(token)


def test_text_stays_text_and_joins_to_the_reply(page, model):
    markup = '<img src=x onerror="alert(1)"><b>🌧 雨</b>'
    model.engine.reply = markup + " there"
    page.get_by_label("Message 1", exact=True).fill("</textarea><i>Hi</i>!")
    set_knobs(page, max_output_tokens=99, stop="here")
    run(page)
    assert text(page) == markup + " t"
    tokens(page).nth(3).click()
    button(page, "Add to chat").click()
    expect(page.get_by_label("Message 2", exact=True)).to_have_value(markup + " t")
    button(page, "Copy as code").click()
    expect(page.locator("#copy pre")).to_contain_text("</textarea><i>Hi</i>!")
    assert page.locator("main img, #work b, #copy :is(img, b, i)").count() == 0


def test_completion_and_infill_with_several_choices(page, model):
    model.engine.reply = lambda seen: "filled" if "<|fim_middle|>" in seen else "continued"
    page.get_by_label("Completion").check()
    run(page)
    assert text(page) == "continued"
    page.get_by_label("Infill").check()
    page.get_by_label("Text after the gap").fill("the end")
    set_knobs(page, n=2)
    assert run(page)["suffix"] == "the end"
    expect(page.get_by_role("listbox")).to_have_text([re.compile("^filled")] * 2)


def test_tokens_stream_in_and_escape_stops_them(page, model):
    model.engine.delay = 0.05
    set_knobs(page, max_output_tokens=900)
    button(page, "Run").click()
    expect(tokens(page).nth(2)).to_be_visible()
    expect(button(page, "Stop")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator(".pane .foot")).to_contain_text("stopped")


def test_a_broken_stream_keeps_its_text_and_says_why(page, model):
    model.engine.fault = lambda call: model.engine.evaluated("decode") > 3 and GenerationError("the cache is full")
    run(page)
    expect(page.locator(".pane .fault")).to_have_text("the cache is full")
    assert text(page)


def test_a_forgotten_position_is_fetched_again(page, model):
    run(page)
    model.planner.snapshots = SnapshotStore()
    tokens(page).nth(4).click()
    set_knobs(page, top_k=2)
    expect(page.locator("#chart tbody tr:not(.cut)")).to_have_count(2)


def test_copying_names_what_the_engine_would_lose(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    set_knobs(page, top_k=7, top_a=0.1)
    button(page, "Copy as code").click()
    page.get_by_label("Dialect").select_option("ollama")
    expect(page.locator("#copy-notes")).to_contain_text("top_a is lost")
    expect(page.locator("#copy-notes")).to_contain_text("for Ollama itself, not for this server")
    page.get_by_label("Python").check()
    button(page, "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert all(part in copied for part in ("urlopen", "ENGINE_URL", "/api/chat", "'top_k': 7"))
    assert page.url not in copied


def test_an_api_key_is_asked_for_until_it_is_right(model, visit):
    with serve(model, access=Access(["sesame"])) as url:
        page = visit(url)
        page.get_by_label("API key", exact=True).fill("barley")
        page.keyboard.press("Enter")
        expect(page.locator("#key .fault")).to_have_text("the API key is wrong")
        page.get_by_label("API key", exact=True).fill("sesame")
        page.keyboard.press("Enter")
        set_knobs(page, max_output_tokens=3)
        page.reload()
        run(page)
        expect(tokens(page)).to_have_count(3)
        button(page, "Copy as code").click()
        expect(page.locator("#copy pre")).to_contain_text("Bearer $TRIMTAB_API_KEY")


def test_a_gateway_says_that_it_cannot_trace(smol_url, visit):
    with serve(Gateway(smol_url, "openai")) as url:
        page = visit(url)
        expect(page.locator("#chart-note")).to_contain_text("gateway")
        set_knobs(page, max_output_tokens=3)
        for mode in ("Chat", "Completion"):
            page.get_by_label(mode, exact=True).check()
            run(page)
            tokens(page).nth(1).click()
            expect(page.locator("#chart tr.drawn td.before")).to_contain_text("%")
        set_knobs(page, top_a=0.5)
        button(page, "Run").click()
        expect(page.locator("#knob-top_a-fault")).not_to_be_empty()


def test_an_upstream_without_log_probabilities_still_gives_text(visit):
    with StandIn("openai") as upstream, serve(Gateway(upstream.url, "openai")) as url:
        upstream.replies.append(Reply([b'{"error": {"message": "logprobs are not supported"}}'], 400))
        page = visit(url)
        run(page)
        assert text(page) == "".join(upstream.texts)


def test_a_comparison_runs_on_an_upstream_that_takes_no_seed_and_says_so(visit):
    with StandIn("anthropic") as upstream, serve(Gateway(upstream.url, "anthropic")) as url:
        page = visit(url)
        page.get_by_label("Compare").check()
        run(page)
        assert text(page, "A") == text(page, "B") == "".join(upstream.texts)
        expect(page.get_by_text("takes no seed")).to_have_count(2)
        button(page, "Copy as code").click()
        expect(page.locator("#copy-notes")).to_contain_text("It has no seed")


@pytest.mark.parametrize("width", [340, 800])
def test_a_narrow_screen_does_not_scroll_sideways_in_either_theme(page, width):
    page.set_viewport_size({"width": width, "height": 700})
    page.get_by_label("Compare").check()
    page.get_by_label("Preset").select_option("llamacpp")
    set_knobs(page, seed=1, stop="x" * 200, regex="[a-z]+")
    run(page)
    tokens(page, "B").first.click()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.get_by_label("top_p slider").press("Home")
    expect(page.locator("#chart tbody tr:not(.cut)")).to_have_count(1)
    for part in (page.get_by_label("top_p slider"), page.locator("#chart tr.drawn")):
        expect(part).to_be_in_viewport()

    for scheme, bright in (("light", True), ("dark", False)):
        page.emulate_media(color_scheme=scheme)
        red = int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
        assert (red > 128) == bright
