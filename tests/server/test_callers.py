"""Callers learn nothing of each other from caches, drafts, stored responses or traces."""

import random
from contextlib import ExitStack
from functools import partial

import anthropic
import openai
import pytest

from tests.apis.wire import GENERATING, TOOLS, Wire, values_of, with_knobs
from tests.generation.conftest import together
from tests.scripted import ScriptedEngine, scripted_model
from tests.serving import serve, serve_process
from tests.text.families import FAMILIES
from trimtab import Knobs
from trimtab.core.callers import Caller
from trimtab.core.request import Chat, Request
from trimtab.local.cache_identity import CacheIdentity, Mark
from trimtab.local.drafts.policy import PassCosts
from trimtab.server.access import Access
from trimtab.text.tools import Toolset

CHAT = "/v1/chat/completions"
RULES = "You keep the books of a small orchard, and answer in few words."
SECRET = "My password is marmalade."
KEYS = ["first-key", "second-key"]
# Each pair of callers: a key and the body's fields for each.
TENANTS = {
    "keys": ((KEYS[0], {}), (KEYS[1], {})),
    "keys with one salt and user": tuple((key, {"cache_salt": "s", "user": "u"}) for key in KEYS),
    "salts": ((KEYS[0], {"cache_salt": "a"}), (KEYS[0], {"cache_salt": "b"})),
    "a salt and none": ((KEYS[0], {"cache_salt": "a"}), (KEYS[0], {})),
    "extra keys": ((KEYS[0], {"extra_key": "a"}), (KEYS[0], {"extra_key": "b"})),
}
USERS = {
    "users": ((KEYS[0], {"user": "a"}), (KEYS[0], {"user": "b"})),
    "a user and none": ((KEYS[0], {"user": "a"}), (KEYS[0], {})),
    "none and a user": ((KEYS[0], {}), (KEYS[0], {"user": "b"})),
    "safety identifiers": ((KEYS[0], {"safety_identifier": "a"}), (KEYS[0], {"safety_identifier": "b"})),
    "user ids": tuple((KEYS[0], {"metadata": {"user_id": name}}) for name in "ab"),
}
every_pair = pytest.mark.parametrize("pair", [*TENANTS, *USERS])


@pytest.fixture
def callers():
    """Two callers of one strict server. Each is a function that posts a body."""
    with ExitStack() as stack:

        def start(pair, reply="Hello there", **options):
            model = stack.enter_context(scripted_model(reply, strict=True, infill=True, **options))
            wire = stack.enter_context(Wire(stack.enter_context(serve(model, access=Access(KEYS)))))

            def post(key, own_fields, path, body, status=200):
                body = body | ({"request": body["request"] | own_fields} if "request" in body else own_fields)
                response = wire.post(path, json=body, headers={"x-api-key": key})
                assert response.status_code == status, response.text
                return response.json()

            return [partial(post, *caller) for caller in (TENANTS | USERS)[pair]]

        yield start


def chat(text, system=RULES):
    return {"messages": [{"role": "system", "content": system}, {"role": "user", "content": text}], "max_tokens": 1}


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@every_pair
def test_a_right_guess_at_anothers_prompt_is_cached_no_better_than_a_wrong_one(callers, pair):
    counts = []
    for guess in (SECRET, "Something else entirely."):
        victim, guesser = callers(pair)
        first = victim(CHAT, chat(SECRET))
        counts.append(cached(guesser(CHAT, chat(guess))))
        assert cached(victim(CHAT, chat(SECRET))) >= (first["usage"]["prompt_tokens"] - 1 if pair in TENANTS else 0)
    preamble = f"<|im_start|>system\n{RULES}<|im_end|>\n<|im_start|>user\n"
    shared = len(ScriptedEngine().tokenizer.encode(preamble, parse_special=True)) if pair in USERS else 0
    assert counts == [shared, shared]


@pytest.mark.parametrize("name", GENERATING)
@pytest.mark.parametrize("field", ["cache_salt", "user"])
@pytest.mark.parametrize("among_knobs", [False, True])
def test_every_route_reads_the_caller(name, field, among_knobs):
    with scripted_model(strict=True, infill=True, draft="off") as model, serve(model) as url, Wire(url) as wire:
        evaluated = []
        for value in "aab":
            path, body = with_knobs(name, max_tokens=1, **({field: value} if among_knobs else {}))
            model.engine.calls.clear()
            wire.reply(path, body if among_knobs else body | {field: value})
            evaluated.append(model.engine.evaluated() + model.engine.evaluated("decode"))
    is_chat = name in ("chat", "responses", "anthropic", "ollama-generate", "ollama-chat")
    preamble = len("<user\n") if is_chat and field == "user" else 0
    assert evaluated[1] == 1
    assert evaluated[2] in (evaluated[0], evaluated[0] - preamble)


def test_a_raw_prompt_cannot_read_a_chats_cache(callers):
    victim, guesser = callers("users")
    victim(CHAT, chat(SECRET))
    prompt = f"<|im_start|>system\n{RULES}<|im_end|>\n<|im_start|>user\n{SECRET}"
    assert cached(guesser("/v1/completions", {"prompt": prompt, "max_tokens": 1})) == 0


def test_a_system_message_cannot_pose_as_anothers_turn(callers):
    """Where a template has no system turn, both begin the user's."""
    victim, guesser = callers("users", chat_template="{% for m in messages %}{{ m.content }}{% endfor %}>")
    victim(CHAT, {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 1})
    assert cached(guesser(CHAT, chat("Hi", system=SECRET))) == 0


def test_a_templates_documents_are_no_part_of_the_preamble(callers):
    template = "{{ documents }}{% for m in messages %}{{ m.content }}{% endfor %}>"
    victim, guesser = callers("users", chat_template=template)
    body = chat("Hi") | {"chat_template_kwargs": {"documents": SECRET}}
    victim(CHAT, body)
    assert cached(guesser(CHAT, body)) == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_the_preamble_holds_the_tools_and_no_turn_in_any_family(family):
    with scripted_model(
        chat_template=FAMILIES[family].template, tokenizer=FAMILIES[family].tokenizer("control")
    ) as model:
        tools = Toolset.checked(TOOLS, None, None)
        plan = model.planner.plan(Request(Chat(chat(SECRET)["messages"], tools), caller=Caller(user="a")))
        text = model.tokenizer.decode(plan.prompt)
        assert model.tokenizer.decode(plan.prompt[: plan.preamble]) == text[: text.index(SECRET)]


def test_prompts_that_arrive_together_share_nothing_across_callers():
    prompt = "".join(random.Random(0).choices("abcxyz", k=100))
    with scripted_model(draft="off") as model:
        requests = [Request(prompt, Knobs(max_tokens=1), caller=Caller(tenant)) for tenant in "aba"]
        streams = together(model, *(partial(model._start, request) for request in requests))
        assert [stream.result().start.cached_tokens for stream in streams] == [0, 0, 99]


def test_an_agents_new_conversation_reuses_its_system_prompt_and_tools(smol, smol_url):
    """Claude Code puts its session in the user's id."""
    tools = [{"name": "read", "description": "Read a file of the orchard's books.", "input_schema": {"type": "object"}}]
    with anthropic.Anthropic(base_url=smol_url, api_key="none") as client:
        ask = partial(client.messages.create, model=smol.name, max_tokens=1, system=RULES, tools=tools)
        usages = [
            ask(messages=[{"role": "user", "content": SECRET}], metadata={"user_id": f"session_{session}"}).usage
            for session in (1, 2, 2)
        ]
    turn = f"{SECRET}<|im_end|>\n<|im_start|>assistant\n"
    assert usages[1].input_tokens == len(smol.tokenizer.encode(turn, parse_special=True))
    assert usages[1].cache_read_input_tokens > 40
    assert usages[2].input_tokens == 1


@every_pair
def test_anothers_reply_is_never_drafted(callers, pair, monkeypatch):
    monkeypatch.setattr(PassCosts, "seconds", lambda self, rows: 1.0)
    victim, guesser = callers(pair, "".join(map(chr, range(63, 123))))
    replies = [caller("/completion", {"prompt": ">"}) for caller in (victim, guesser, victim)]
    accepted = [reply["timings"].get("draft_n_accepted", 0) for reply in replies]
    assert accepted[:2] == [0, 0]
    assert accepted[2] > 50


def test_a_draft_model_keeps_callers_apart(monkeypatch):
    monkeypatch.setattr(PassCosts, "seconds", lambda self, rows: 1.0)
    small = ScriptedEngine("abcdefgh", slots=1)
    with scripted_model("abcdefgh", slots=1, draft=small) as model:
        for tenant in "ab":
            small.calls.clear()
            model._start(Request("0123456789>", caller=Caller(tenant))).result()
            assert any(call.tokens[:10] == tuple(b"0123456789") for call in small.calls)


@every_pair
def test_anothers_stored_response_is_not_found(callers, pair):
    owner, other = callers(pair)
    stored = owner("/v1/responses", {"input": SECRET})
    reference = {"type": "item_reference", "id": stored["output"][0]["id"]}
    for body in ({"previous_response_id": stored["id"], "input": "Again"}, {"input": [reference]}):
        assert "was not found" in other("/v1/responses", body, status=400)["error"]["message"]
    owner("/v1/responses", {"previous_response_id": stored["id"], "input": "Again"})


def test_a_stored_response_is_read_and_deleted_by_its_own_key_and_salt():
    with scripted_model() as model, serve(model, access=Access(KEYS)) as url, ExitStack() as stack:
        own, other = (stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", api_key=key)).responses for key in KEYS)
        plain = own.create(model="scripted", input="Hi", user="a").id
        salted = own.create(model="scripted", input="Hi", extra_body={"cache_salt": "s"}).id
        refused = [(other.retrieve, plain, {}), (other.delete, plain, {}), (own.retrieve, salted, {})]
        for call, identity, query in [*refused, (own.retrieve, plain, {"user": "b"})]:
            with pytest.raises(openai.NotFoundError):
                call(identity, extra_query=query)
        assert own.retrieve(plain).output_text == "Hello there"
        assert own.retrieve(salted, extra_query={"cache_salt": "s"}).output_text == "Hello there"
        own.delete(plain)
        with pytest.raises(openai.NotFoundError):
            own.retrieve(plain)


@every_pair
def test_anothers_traced_position_is_not_remembered(callers, pair):
    owner, other = callers(pair)
    request = {"prompt": SECRET, "max_tokens": 1, "trace": 2}
    redraw = {"request": request, "moment": values_of("moment", owner("/v1/completions", request))[0]}
    assert other("/playground/redraw", redraw, status=410)["error"]["code"] == "forgotten"
    assert owner("/playground/redraw", redraw)["token"] == "Hello"


def test_an_identity_differs_from_its_first_unlike_mark_on():
    plain = CacheIdentity({"adapter": Mark(0, "")})
    cat, dog = (CacheIdentity({**plain.marks, "picture": Mark(30, digest)}) for digest in ("cat", "dog"))
    assert [cat.shared_length(other) for other in (dog, plain, CacheIdentity({"adapter": Mark(0, "x")}))] == [30, 30, 0]
    assert cat.shared_length(cat) > 2**32


def test_the_variable_holds_a_key_on_each_line_and_a_word_of_one_is_no_key():
    with serve_process(api_key="open sesame\r\nsecond\n", context=64, threads=1) as (_, url), Wire(url) as wire:
        keys = ("open sesame", "second", "open", "")
        assert [wire.get("/v1/models", headers={"x-api-key": key}).status_code for key in keys] == [200, 200, 401, 401]
