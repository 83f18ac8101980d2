"""Bodies for servers that the tests cannot run, checked against what those servers publish.

$TRIMTAB_API_SOURCES holds the packages `vllm` and `sglang` unpacked, and TGI's docs/openapi.json as tgi.json.
"""

import ast
import json
import os
from pathlib import Path

import jsonschema
import pytest

from tests.apis.wire import ASK, TOOLS, WEATHER
from trimtab.apis.registry import DIALECTS
from trimtab.apis.writing import write_request
from trimtab.core.request import Request

SOURCES = os.environ.get("TRIMTAB_API_SOURCES")
pytestmark = [pytest.mark.sweep, pytest.mark.skipif(not SOURCES, reason="$TRIMTAB_API_SOURCES is not set")]
EVERYTHING = {
    "temperature": 0.5,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.1,
    "typical_p": 0.9,
    "seed": 7,
    "n": 2,
    "logprobs": 2,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "logit_bias": {"1": 2},
    "banned_tokens": [2],
    "allowed_tokens": [1],
    "banned_phrases": ["a"],
    "stop": ["a"],
    "stop_token_ids": [3],
    "max_tokens": 9,
    "min_tokens": 1,
    "include_stop": True,
    "ignore_eos": True,
    "skip_special_tokens": False,
    "reasoning_budget_tokens": 5,
}
CONSTRAINTS = [{"json_schema": WEATHER["parameters"]}, {"regex": "a"}, {"grammar": 'root ::= "a"'}, {"choice": ["a"]}]
CHAT = {"messages": ASK, "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
PROMPTS = [
    {"prompt": "a", "echo": True},
    {"prompt": [1]},
    {"prompt": "a", "suffix": "b"},
    CHAT | {"chat_template_kwargs": {"a": 1}, "continue_final_message": True},
]
SGLANG_OPENAI = "sglang/srt/entrypoints/openai/protocol.py"
# For a dialect's route, or for an object nested in a body: the file and the class that declare its fields.
CLASSES = {
    ("vllm", "/v1/chat/completions"): ("vllm/entrypoints/openai/chat_completion/protocol.py", "ChatCompletionRequest"),
    ("vllm", "/v1/completions"): ("vllm/entrypoints/openai/completion/protocol.py", "CompletionRequest"),
    ("sglang", "/v1/chat/completions"): (SGLANG_OPENAI, "ChatCompletionRequest"),
    ("sglang", "/v1/completions"): (SGLANG_OPENAI, "CompletionRequest"),
    ("sglang", "/generate"): ("sglang/srt/managers/io_struct.py", "GenerateReqInput"),
}
NESTED = {
    "structured_outputs": ("vllm/sampling_params.py", "StructuredOutputsParams"),
    "sampling_params": ("sglang/srt/sampling/sampling_params.py", "SamplingParams"),
}


def bodies(dialect, path):
    target = DIALECTS[dialect].target(path)
    for prompt in PROMPTS:
        for knobs in [{}, {"temperature": 0}, *(EVERYTHING | constraint for constraint in CONSTRAINTS)]:
            asked = DIALECTS["trimtab"].read(prompt | knobs).request
            body, losses = write_request(Request(asked.prompt, asked.knobs, echo=asked.echo), target)
            if not {loss.knob for loss in losses if loss.kind == "impossible"} & {
                "prompt",
                "token_ids",
                "suffix",
                "messages",
            }:
                yield body


def declared(file, name):
    tree = ast.parse(Path(SOURCES, file).read_text())
    [declaration] = (node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name)
    return {node.target.id for node in declaration.body if isinstance(node, ast.AnnAssign)}


@pytest.mark.parametrize(("dialect", "path"), CLASSES)
def test_every_field_is_declared_in_the_source(dialect, path):
    written = list(bodies(dialect, path))
    assert written
    assert {key for body in written for key in body} - declared(*CLASSES[dialect, path]) == set()
    for holder, source in NESTED.items():
        assert {key for body in written for key in body.get(holder, ())} - declared(*source) == set()


@pytest.mark.parametrize(("path", "name"), [("/generate", "GenerateRequest"), ("/v1/chat/completions", "ChatRequest")])
def test_tgis_schema_accepts_the_body(path, name):
    components = json.loads(Path(SOURCES, "tgi.json").read_text())["components"]
    for closed in (name, "GenerateParameters"):
        components["schemas"][closed]["additionalProperties"] = False
    # The schema has a tool's `parameters` under the name `arguments`, for which the server takes either.
    components["schemas"]["FunctionDefinition"]["required"].remove("arguments")
    written = list(bodies("tgi", path))
    assert written
    for body in written:
        jsonschema.validate(body, {"$ref": f"#/components/schemas/{name}", "components": components})
