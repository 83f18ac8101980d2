"""What is sent, what is refused, and what is warned of."""

import subprocess
import sys

import pytest

from tests.gateway import wire
from tests.gateway.stand_in import HELLO, Reply, StandIn, only
from trimtab import KnobError, Knobs, RequestError
from trimtab.core.request import Chat, Request
from trimtab.errors import UpstreamError
from trimtab.server.gateway import Gateway
from trimtab.text.infill.prompt import File, Infill
from trimtab.text.infill.registry import get_template

QWEN = get_template("qwen_coder")
_USAGE = {"include_usage": True}
_RUNNING_USAGE = {"model": wire.MODEL, "stream": True, "stream_options": _USAGE | {"continuous_usage_stats": True}}
_NEUTRAL = {"min_p": 0, "repetition_penalty": 1}
# Written by hand from each upstream's own request schema.
SENT = {
    "vllm": _RUNNING_USAGE | _NEUTRAL | {"top_k": 0, "frequency_penalty": 0, "presence_penalty": 0},
    "sglang": _RUNNING_USAGE | _NEUTRAL | {"top_k": -1},
    "openai": {"model": wire.MODEL, "stream": True, "stream_options": _USAGE},
}


@only(*SENT)
def test_bodies_in_openai_form(upstream, gateway, dialect):
    knobs = {"temperature": 0.5, "top_p": 0.9, "seed": 7}
    gateway.ask("Hi", max_tokens=5, **knobs)
    gateway.ask(HELLO, max_tokens=5, **knobs)
    assert [(seen.path, seen.body) for seen in upstream.seen] == [
        (wire.COMPLETIONS, SENT[dialect] | knobs | {"prompt": "Hi", "max_tokens": 5}),
        (wire.CHAT, SENT[dialect] | knobs | {"messages": HELLO.messages, "max_completion_tokens": 5}),
    ]


@only("tgi")
def test_bodies_for_tgi_name_no_model_and_no_off_value(upstream, gateway):
    knobs = {"temperature": 0.5, "seed": 7}
    for prompt in ("Hi", HELLO):
        gateway.ask(prompt, max_tokens=5, top_p=1, presence_penalty=0, stop="x", **knobs)
    parameters = knobs | {"do_sample": True, "max_new_tokens": 5, "details": True}
    assert [(seen.path, seen.body) for seen in upstream.seen] == [
        ("/generate_stream", {"inputs": "Hi", "parameters": parameters}),
        (wire.CHAT, knobs | {"messages": HELLO.messages, "max_tokens": 5, "stream": True, "stream_options": _USAGE}),
    ]


@only("vllm", "sglang")
@pytest.mark.parametrize(("prompt", "limit"), [("né", 4096 - 3 - 8), ("a" * 5000, 512)])
def test_no_limit_is_not_left_to_become_sixteen_where_the_prompt_cannot_be_counted(upstream, gateway, prompt, limit):
    upstream.pages["/tokenize"] = Reply([b"Not Found"], 404)
    assert gateway.ask(prompt).warnings == ()
    assert upstream.body["max_tokens"] == limit


@pytest.mark.parametrize(
    ("dialect", "refusal"),
    [
        (
            "vllm",
            Reply([wire.line({"error": {"message": "This model's maximum context length is 4096 tokens."}})], 400),
        ),
        ("sglang", Reply([wire.line({"message": "max_completion_tokens is too large: 5000."})], 400)),
        ("tgi", Reply([wire.event({"error": {"message": "`inputs` tokens + …", "http_status_code": 422}})])),
    ],
)
def test_a_limit_past_the_context_is_cut_to_fit(upstream, gateway, refusal):
    upstream.replies.append(refusal)
    assert gateway.ask(HELLO, max_tokens=5000).text == "Rain falls 🌧"
    first, second = (seen.body for seen in upstream.seen)
    assert {name: value for name, value in first.items() if value != 5000} == second != first

    upstream.replies += [refusal] * 2
    with pytest.raises(UpstreamError) as raised:
        gateway.ask(HELLO, max_tokens=5000)
    assert (raised.value.status, raised.value.code) == (400, "context_length_exceeded")


@only("vllm")
def test_precedence(upstream, connect):
    gateway = connect(preset=Knobs(temperature=0.3, top_k=5))
    result = gateway.send(Request(HELLO, Knobs(top_k=9), defaults=Knobs(temperature=0.8, top_k=40, top_p=0.5)))
    assert [upstream.body[name] for name in ("top_k", "temperature", "top_p")] == [9, 0.3, 0.5]
    assert (result.start.knobs.temperature, upstream.body["seed"]) == (0.3, result.seed)


def test_what_cannot_be_honoured_is_refused_by_the_callers_name_before_anything_is_sent(upstream, gateway):
    requests = [Request("fine"), Request("Hi", Knobs(tfs_z=0.5, top_a=0.1))]
    with pytest.raises(RequestError, match=r"tfs_z cannot be done.*top_a cannot be done") as raised:
        gateway.run(gateway.gather(*requests))
    assert (raised.value.status, raised.value.param, upstream.seen) == (400, "tfs_z", [])
    assert gateway.ask(HELLO, tfs_z=1).warnings == ()


@pytest.mark.parametrize(
    ("dialect", "sent", "words"),
    [
        ("vllm", Request("a", Knobs(talker_temperature=1)), "stage talker, which this model lacks"),
        ("vllm", Request(""), "empty prompt"),
        ("vllm", Request([1], echo=True), "echo only text"),
        ("llamacpp", Request("a", Knobs(logprobs=1), echo=True), "score a prompt"),
        ("llamacpp", Request("a", Knobs(logit_bias={1000: 1})), "token 1000 does not exist"),
        ("ollama", Request([1]), "takes no token ids"),
        ("ollama", Request(Infill("", "b")), "empty prefix.*--infill-template"),
        ("tgi", Request(Infill("a", "b")), "takes no suffix.*--infill-template"),
        ("tgi", Request(Chat(HELLO.messages, continue_final=True)), "only an assistant"),
        ("openai", Request(Chat(HELLO.messages, continue_final=True)), "cannot continue"),
    ],
)
def test_refusals(upstream, gateway, sent, words):
    with pytest.raises(RequestError, match=words):
        gateway.send(sent)
    assert upstream.seen == []


@only("sglang")
def test_an_approximation_is_a_warning_or_when_strict_an_error(upstream, connect):
    with pytest.raises(RequestError, match=r"output only.*strict"):
        connect(strict=True).ask(repetition_penalty=1.2)
    assert upstream.seen == []
    [warning] = connect().ask(repetition_penalty=1.2).warnings
    assert "output only" in warning


@only("openai")
def test_losing_a_default_of_the_clients_dialect_is_only_a_warning(upstream, gateway):
    [warning] = gateway.send(Request(HELLO, defaults=Knobs(top_k=40))).warnings
    assert warning.startswith("top_k cannot be done")
    assert "top_k" not in upstream.body


@only("llamacpp", "tgi")
def test_a_last_message_that_will_be_continued_is_named(gateway):
    messages = [*HELLO.messages, {"role": "assistant", "content": "It"}]
    assert "continue an assistant's last message" in gateway.ask(Chat(messages)).warnings[0]
    assert gateway.ask(Chat(messages, continue_final=True)).warnings == ()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dialect": "gemini"}, RequestError, "must be one of vllm, sglang"),
        ({"timeout": float("nan")}, RequestError, "timeout"),
        ({"most_running": 0}, RequestError, "most_running"),
        ({"preset": Knobs(top_k=5)}, RequestError, "top_k cannot be done"),
        ({"preset": Knobs(talker_top_p=0.5)}, KnobError, "no stages"),
    ],
)
def test_bad_settings_fail_at_once(options, error, words):
    with StandIn("openai") as upstream, pytest.raises(error, match=words):
        Gateway(upstream.url, **{"dialect": "openai"} | options)


def prompt_in(body):
    return body.get("prompt", body.get("inputs"))


@pytest.mark.parametrize("marker", [["<|file_sep|>"], ["<|file", "_sep|>x"]])
def test_infill_is_rendered_and_a_marker_ends_it(upstream, connect, dialect, marker):
    upstream.texts = ["a <", " b", *marker, "more"]
    result = connect(infill_template=QWEN).ask(Infill("x = {suffix}", "\n<prefix>"), max_tokens=9)
    assert prompt_in(upstream.body) == "<|fim_prefix|>x = {suffix}<|fim_suffix|>\n<prefix><|fim_middle|>"
    assert (result.text, result.choices[0].finish.cause, result.choices[0].finish.stop) == ("a < b", "end_token", None)
    assert upstream.body.get("skip_special_tokens") is (False if dialect in ("vllm", "sglang") else None)
    assert ("<|file_sep|>" in upstream.body.get("preserved_tokens", ())) == (dialect == "llamacpp")


@only("vllm")
def test_a_marker_in_the_users_code_stays_text(upstream, connect):
    upstream.texts = ["'<\u200b|im_end", "' <|"]
    infill = Infill("'<|fim_middle|>'", "<|im_end|>", [File("a.py", "<|file_sep|>")], "b.py")
    result = connect(infill_template=QWEN).ask(infill)
    assert upstream.body["prompt"] == (
        "<|repo_name|>project\n<|file_sep|>a.py\n<\u200b|file_sep|>\n<|file_sep|>b.py\n"
        "<|fim_prefix|>'<\u200b|fim_middle|>'<|fim_suffix|><\u200b|im_end|><|fim_middle|>"
    )
    assert "zero-width space was put inside <|fim_middle|>, <|im_end|>, <|file_sep|>" in result.warnings[0]
    assert result.text == "'<|im_end' <|"


@pytest.mark.parametrize(
    ("dialect", "path", "field"),
    [
        ("llamacpp", "/infill", "input_suffix"),
        ("ollama", "/api/generate", "suffix"),
        ("openai", wire.COMPLETIONS, "suffix"),
    ],
)
def test_without_a_template_the_upstreams_own_infill_is_used(upstream, gateway, path, field):
    assert gateway.ask(Infill("a", "b")).text == "Rain falls 🌧"
    assert (upstream.seen[0].path, upstream.body[field]) == (path, "b")


def test_the_gateway_loads_no_kernel_or_engine():
    code = "import sys, trimtab.server.gateway; print(*{'numba', 'trimtab_engine', 'torch'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip() == ""
