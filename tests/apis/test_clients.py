"""Unmodified clients, against the real model."""

import json
from typing import Literal

import huggingface_hub
import ollama
import openai
import pytest
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from tests.conftest import SMOL

ASK = [{"role": "user", "content": "Capital of France?"}]
FEW = {"temperature": 0, "max_tokens": 7}
ANSWER = "The capital of France is Paris."
LEAD = "The capital of France is"


class City(BaseModel):
    name: Literal["Paris", "Rome"]
    rank: int = Field(ge=1, le=9)


TOOLS = [{"type": "function", "function": {"name": "visit", "parameters": City.model_json_schema()}}]


@pytest.fixture(scope="module")
def client(smol_url):
    with openai.OpenAI(base_url=f"{smol_url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_openai_chats(client):
    assert [model.id for model in client.models.list()] == [SMOL]
    assert client.chat.completions.create(model=SMOL, messages=ASK, **FEW).choices[0].message.content == ANSWER
    with client.chat.completions.stream(
        model=SMOL, messages=ASK, stream_options={"include_usage": True}, **FEW
    ) as stream:
        final = stream.until_done().current_completion_snapshot
    assert (final.choices[0].message.content, final.usage.completion_tokens) == (ANSWER, 7)


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The client says so of the whole route.
def test_openai_completes(client):
    asked = {"model": SMOL, "prompt": LEAD, "temperature": 0, "max_tokens": 1}
    assert client.completions.create(**asked).choices[0].text == " Paris"
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**asked, stream=True)) == " Paris"
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(**asked, top_p=2)
    assert refusal.value.param == "top_p"


def test_openai_parses(client):
    reply = client.chat.completions.parse(model=SMOL, messages=ASK, response_format=City, temperature=0)
    assert isinstance(reply.choices[0].message.parsed, City)
    assert "warnings" not in reply.model_extra


def test_openai_calls_a_tool_and_reads_its_result(client):
    with client.chat.completions.stream(
        model=SMOL, messages=ASK, tools=TOOLS, tool_choice="required", temperature=0
    ) as stream:
        message = stream.get_final_completion().choices[0].message
    [call] = message.tool_calls
    assert City.model_validate_json(call.function.arguments)
    turns = [*ASK, message, {"role": "tool", "tool_call_id": call.id, "content": "Done."}]
    reply = client.chat.completions.create(model=SMOL, messages=turns, tools=TOOLS, tool_choice="none", max_tokens=1)
    assert (reply.choices[0].message.tool_calls, reply.model_extra.get("warnings")) == (None, None)


def test_openai_responds(client):
    with client.responses.stream(model=SMOL, input=ASK, temperature=0, max_output_tokens=7) as stream:
        assert "".join(event.delta for event in stream if event.type == "response.output_text.delta") == ANSWER
    assert isinstance(
        client.responses.parse(model=SMOL, input=ASK, text_format=City, temperature=0).output_parsed, City
    )


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(client, method):
    model = ChatOpenAI(model=SMOL, base_url=str(client.base_url), api_key="none", temperature=0, max_retries=0)
    assert isinstance(model.with_structured_output(City, method=method).invoke(ASK), City)


def test_ollama(smol_url):
    few = {"temperature": 0, "num_predict": 7}
    with ollama.Client(smol_url) as client:
        assert [entry.model for entry in client.list().models] == [SMOL]
        assert client.show(SMOL).modelinfo["llama.context_length"] == 1024
        assert "".join(part.message.content for part in client.chat(SMOL, ASK, options=few, stream=True)) == ANSWER
        assert client.generate(SMOL, ASK[0]["content"], options=few).response == ANSWER
        assert City.model_validate_json(
            client.chat(SMOL, ASK, format=City.model_json_schema(), options={"seed": 1}).message.content
        )
        with pytest.raises(ollama.ResponseError, match="top_p"):
            client.chat(SMOL, ASK, options={"top_p": 0})


def test_huggingface_hub(smol_url):
    with huggingface_hub.InferenceClient(smol_url) as client:
        assert client.text_generation(LEAD, max_new_tokens=1, top_p=1.0) == " Paris"
        [last] = client.text_generation(LEAD, max_new_tokens=1, stream=True, details=True)
        assert (last.token.text, last.generated_text, last.details.finish_reason) == (" Paris", " Paris", "length")
        grammar = {"type": "json", "value": City.model_json_schema()}
        assert City(**json.loads(client.text_generation(LEAD, grammar=grammar)))
        form = {"type": "json_schema", "json_schema": {"name": "City", "schema": City.model_json_schema()}}
        assert City.model_validate_json(
            client.chat_completion(ASK, response_format=form, seed=1).choices[0].message.content
        )
        with pytest.raises(huggingface_hub.errors.ValidationError, match="use temperature 0"):
            client.text_generation(LEAD, top_p=0.0)
