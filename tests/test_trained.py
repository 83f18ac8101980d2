"""Models that were trained to call tools, to fill in and to reason, through a server and OpenAI's client."""

import json
from contextlib import closing

import jsonschema
import numpy as np
import openai
import pytest
from scipy.special import log_softmax

import trimtab
from bench.models import GRANITE, SMOL_3
from tests.clients.coding_agents import Opencode
from tests.serving import serve, serve_process
from trimtab.local.engines import checkpoint, open_engine
from trimtab.local.engines.protocol import EngineOptions, Run

pytestmark = pytest.mark.trained
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "unit": {"type": "string", "enum": ["celsius", "fahrenheit"]}},
    "required": ["city", "unit"],
    "additionalProperties": False,
}
FUNCTION = {"name": "get_weather", "description": "The weather now.", "parameters": PARAMETERS, "strict": True}
TOOLS = [{"type": "function", "function": FUNCTION}]
GREEDY = {"model": "", "temperature": 0}


def fetched(repo):
    try:
        checkpoint.folder_of(repo, lambda *_: None)
    except trimtab.ModelError as error:
        pytest.skip(str(error))
    return repo


def served(repo, quantisation):
    """Strictly, so that any warning fails the test."""
    with (
        trimtab.load(f"{fetched(repo)}:{quantisation}", context=2048, slots=2, threads=1, strict=True) as model,
        serve(model) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client,
    ):
        yield client


@pytest.fixture(scope="module")
def granite():
    yield from served(GRANITE, "Q8_0")


@pytest.fixture(scope="module")
def smol_3():
    yield from served(SMOL_3, "Q4_0")


@pytest.mark.parametrize("repo", [GRANITE, SMOL_3])
def test_by_its_name_it_runs_on_llamacpp_with_transformers_logits(repo):
    text = "def mean(values):\n    return sum(values) / len(values)\n\nThe capital of Norway is Oslo, and of Peru"

    def run(**options):
        with closing(open_engine(fetched(repo), EngineOptions(slots=1, context=64, **options))) as engine:
            tokens = engine.tokenizer.start(engine.tokenizer.encode(text))
            [logits] = engine.evaluate([Run(0, 0, tokens, outputs=len(tokens))])
            return engine.runtime, (tokens, engine.info.chat_template), log_softmax(logits.astype(float), axis=1)

    runtime, prompt, ours = run()
    _, their_prompt, theirs = run(engine="transformers", repeatable=False)
    assert (runtime.engine, runtime.repeatability, prompt) == ("llamacpp", "portable", their_prompt)
    divergence = (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean()
    agreement = (ours.argmax(axis=1) == theirs.argmax(axis=1)).mean()
    print(f"{repo}: KL {divergence:.4f}, the same best token in {agreement:.0%}")
    assert divergence < 0.02
    assert agreement > 0.8


def asking(text):
    return [{"role": "user", "content": text}]


def streamed(client, messages, **options):
    with client.chat.completions.stream(messages=messages, **GREEDY, **{"max_tokens": 120} | options) as stream:
        return stream.get_final_completion().choices[0]


def arguments_of(choice):
    assert choice.finish_reason == "tool_calls"
    arguments = [json.loads(call.function.arguments) for call in choice.message.tool_calls]
    for each in arguments:
        jsonschema.validate(each, PARAMETERS)
    return arguments


def test_a_streamed_tool_loop_with_two_calls(granite):
    messages = asking("What is the weather in Oslo and in Lima, in celsius?")
    first = streamed(granite, messages, tools=TOOLS)
    assert [arguments["city"] for arguments in arguments_of(first)] == ["Oslo", "Lima"]
    messages.append(first.message)
    for call, degrees in zip(first.message.tool_calls, (3, 24), strict=True):
        messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps({"temperature": degrees})})
    second = streamed(granite, messages, tools=TOOLS)
    assert second.finish_reason == "stop"
    assert "3" in second.message.content
    assert "24" in second.message.content


def test_under_auto_it_cannot_leave_an_enum_and_need_not_call(granite):
    [arguments] = arguments_of(streamed(granite, asking("What is the weather in Oslo, in kelvin?"), tools=TOOLS))
    assert arguments["city"] == "Oslo"
    assert streamed(granite, asking("Say hello."), tools=TOOLS).finish_reason == "stop"


def test_a_real_agent_runs_a_command(tmp_path):
    """opencode has the shortest instructions. The server has its defaults, but draws greedily."""
    with serve_process(model=fetched(GRANITE), alias="local", temperature=0) as (server, url):
        agent = Opencode(tmp_path, url)
        done = agent.ask("Use the bash tool to run this command: touch hello.txt", timeout=900)
        said = done.stdout + done.stderr + server.log()
    print(said)
    assert (done.returncode, (agent.work / "hello.txt").exists()) == (0, True)


def test_infill_heals_a_word_and_stops_at_the_suffix(granite):
    def middle(prefix, suffix, **knobs):
        body = {"prompt": prefix, "suffix": suffix, "max_tokens": 40, **GREEDY, **knobs}
        return granite.post("/completions", body=body, cast_to=object)["choices"][0]["text"]

    prefix, suffix = "def fib(n):\n    if n < 2:\n        return n\n    return ", "\n\nprint(fib(10))\n"
    assert "print(fib(10))" in middle(prefix, suffix)
    assert middle(prefix, suffix, stop_at_suffix=True).replace(" ", "") == "fib(n-1)+fib(n-2)"
    prefix = "import json\n\ndef parse(text):\n    return json.lo"
    assert middle(prefix, "\n", token_healing=True).startswith("ads(text)")


SUM = [{"role": "system", "content": "Be brief."}, *asking("What is 17 + 25?")]


def test_reasoning_comes_apart_and_keeps_to_its_budget(smol_3):
    knobs = {"reasoning_budget_tokens": 24, "choice": ["41", "42", "43"]}
    messages = [SUM[0], *asking("What is 17 + 25? Reply with the number only.")]
    reply = smol_3.chat.completions.create(messages=messages, **GREEDY, extra_body=knobs)
    message = reply.choices[0].message
    assert (message.content, reply.usage.completion_tokens_details.reasoning_tokens) == ("42", 27)
    assert "17" in message.reasoning_content
    assert "think>" not in message.reasoning_content


def test_an_effort_of_none_gives_the_answer_at_once(smol_3):
    message = streamed(smol_3, SUM, reasoning_effort="none", max_tokens=24).message
    assert "42" in message.content
    assert not getattr(message, "reasoning_content", None)


def test_it_calls_a_tool_after_reasoning(smol_3):
    messages = [SUM[0], *asking("What is the weather in Oslo, in celsius?")]
    choice = streamed(smol_3, messages, tools=TOOLS, extra_body={"reasoning_budget_tokens": 16})
    assert arguments_of(choice) == [{"city": "Oslo", "unit": "celsius"}]
