"""In a browser: a server of several models, and a gateway to them."""

import threading
from contextlib import ExitStack, contextmanager

import pytest
from playwright.sync_api import expect

from tests.embedding.reference import MINILM
from tests.playground.page import button, knob, run, run_copied_command, set_knobs, text, tokens
from tests.scripted import THINKING_CHATML, scripted_model
from tests.serving import serve
from trimtab import ModelError
from trimtab.server.limits import Limits
from trimtab.server.local import LocalBackend
from trimtab.server.opening import gateway_models, local_backend, pool_of
from trimtab.server.specs import ModelSpec

pytestmark = pytest.mark.peers
REAL = {"vectors": MINILM}


class Models:
    """Each that is not in `REAL` replies with its own name."""

    def __init__(self, stack, names, kinds):
        self.loads = []
        self.broken = set()
        self.may_load = threading.Event()
        self.may_load.set()
        specs = [
            ModelSpec(name, REAL.get(name, name), {"threads": 1}, kind=kinds.get(name, "language")) for name in names
        ]
        pool = stack.enter_context(pool_of(specs, self._open, len(specs), 300, Limits()))
        self.url = stack.enter_context(serve(pool))
        stack.callback(self.may_load.set)

    @contextmanager
    def _open(self, spec, engine_thread):
        self.may_load.wait()
        if spec.name in self.broken:
            raise ModelError("the file is damaged")
        self.loads.append(spec.name)
        if spec.name in REAL:
            with local_backend(spec, engine_thread, limits=Limits()) as backend:
                yield backend
            return
        options = {"chat_template": THINKING_CHATML} if spec.name == "thinker" else {}
        with scripted_model(f"I am {spec.name}", engine_thread=engine_thread, keeps_snapshots=True, **options) as model:
            yield LocalBackend(model, Limits(), spec.name)


@pytest.fixture
def models():
    with ExitStack() as stack:
        yield lambda *names, **kinds: Models(stack, names, kinds)


def pick(page, name):
    page.locator("#model button").click()
    with page.expect_navigation():
        page.get_by_role("link", name=name).click()


def expect_answer_from(page, name):
    expect(page.locator("#model button")).to_have_text(name)
    run(page)
    assert text(page) == f"I am {name}"
    assert page.locator(".pane .foot .row span").inner_text().startswith(f"{name}, ")


def test_one_of_several_models_is_chosen_and_everything_follows_it(models, visit):
    page = visit(models("owner/a", "owner/b").url)
    set_knobs(page, top_k=3)
    pick(page, "owner/b")
    expect(knob(page, "top_k")).to_have_value("3")
    expect_answer_from(page, "owner/b")
    assert run_copied_command(page) == "I am owner/b"
    tokens(page).nth(2).click()
    set_knobs(page, top_k=2)
    expect(page.locator("#chart-note")).to_contain_text("would still be drawn")


def test_back_shows_the_model_that_answers_and_keeps_what_was_typed_since(models, visit):
    page = visit(models("a", "b").url)
    pick(page, "b")
    set_knobs(page, top_k=3)
    with page.expect_event("load"):
        page.evaluate("history.back()")
    expect_answer_from(page, "a")
    expect(knob(page, "top_k")).to_have_value("3")

    with page.expect_event("load"):  # As in a browser that caches the page although it is told not to.
        page.evaluate("dispatchEvent(new PageTransitionEvent('pageshow', { persisted: true }))")
    expect(knob(page, "top_k")).to_have_value("3")


def test_arrow_keys_walk_the_menu_and_only_enter_loads_a_model(models, visit):
    server = models("a", "b", "c")
    page = visit(server.url)
    expect(button(page, "Run")).to_be_visible()
    page.locator("#model button").focus()
    for name in "abc":
        page.keyboard.press("ArrowDown")
        expect(page.get_by_role("link", name=name)).to_be_focused()
    with page.expect_navigation():
        page.keyboard.press("Enter")
    expect_answer_from(page, "c")
    assert server.loads == ["a", "c"]


def test_the_page_says_that_a_model_is_loading_and_offers_the_others_if_it_fails(models, visit):
    server = models("a", "b")
    server.broken.add("a")
    server.may_load.clear()
    page = visit(server.url)
    expect(page.locator("#startup")).to_have_text("Loading a…")
    expect(page.locator("#model button")).to_be_enabled()
    server.may_load.set()
    expect(page.locator("#startup")).to_contain_text("the model a failed to load")
    pick(page, "b")
    expect_answer_from(page, "b")

    pick(page, "a")
    expect(page.locator("#startup")).to_contain_text("the model a failed to load")
    server.broken.clear()
    button(page, "Try again").click()
    expect_answer_from(page, "a")


def test_an_address_that_names_a_model_that_is_gone_offers_the_others(models, visit):
    page = visit(models("a", "b").url + "/?model=gone")
    expect(page.locator("#startup")).to_contain_text("'gone' was not found")
    pick(page, "b")
    expect_answer_from(page, "b")


def test_models_that_write_no_text_are_called_what_they_are_and_never_loaded(models, visit):
    server = models("vectors", "ranks", "chat", vectors="embedding", ranks="reranker")
    page = visit(server.url)
    expect_answer_from(page, "chat")
    expect(page.locator("#models a")).to_have_text(["vectors an embedding model", "ranks a reranker", "chat"])
    for name, title in (("vectors", "an embedding model"), ("ranks", "a reranker")):
        pick(page, name)
        expect(page.locator("#startup")).to_contain_text(f"{name} is {title}")
    assert server.loads == ["chat"]


def test_an_embedding_model_under_another_spelling_is_not_called_a_gateway(models, visit):
    page = visit(models("chat", "vectors", vectors="embedding").url + "/?model=Vectors")
    expect(page.locator("#startup")).to_contain_text("vectors is an embedding model")
    expect(button(page, "Run")).to_be_hidden()


def test_a_knob_for_a_stage_that_the_next_model_lacks_can_be_unset(models, visit):
    page = visit(models("thinker", "plain").url)
    page.locator("#stage select").select_option("reasoning")
    set_knobs(page, top_k=3)
    pick(page, "plain")
    expect(page.locator("#faults")).to_contain_text("reasoning_top_k")
    button(page, "Unset it").click()
    expect_answer_from(page, "plain")


def test_an_adapter_is_chosen_like_a_model(visit):
    with scripted_model(None, adapters=["pirate"]) as model, serve(model) as url:
        page = visit(url)
        set_knobs(page, max_output_tokens=8, seed=1)
        run(page)
        plain = text(page)
        pick(page, "pirate")
        run(page)
        expect(page.locator(".pane .foot")).to_contain_text("pirate")
        assert plain != text(page) == run_copied_command(page)
        set_knobs(page, top_k=2)
        expect(page.locator("#chart tbody tr:not(.cut)")).to_have_count(2)


def test_a_gateway_offers_its_upstreams_models(models, visit):
    specs = [ModelSpec(name, name) for name in "ab"]
    with gateway_models(specs, models("a", "b").url, "openai", Limits()) as pool, serve(pool) as url:
        page = visit(url)
        expect_answer_from(page, "a")
        pick(page, "b")
        page.get_by_label("Compare").check()
        set_knobs(page, stop="am")
        run(page)
        assert (text(page, "A"), text(page, "B")) == ("I am b", "I ")
        expect(page.locator("#difference")).to_have_text("First difference at token 3")
        expect(page.locator("#chart-note")).to_contain_text("gateway")
        assert run_copied_command(page) == "I "
