import json
import os

import litellm
from pydantic import BaseModel

URL = os.environ["SERVER"]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
litellm.suppress_debug_info = True


class City(BaseModel):
    name: str
    tags: list[str]


def user(text):
    return {"role": "user", "content": text}


def check(model, base):
    def complete(*messages, **options):
        return litellm.completion(model=model, api_base=base, api_key="unused", messages=list(messages), **options)

    called = complete(user("Weather?"), tools=TOOLS).choices[0].message
    [call] = called.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "-5"}
    chunks = complete(user("Weather?"), called, result, tools=TOOLS, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "It is cold."
    thought = complete(user("Think.")).choices[0].message
    assert complete(user("Think."), thought, user("Hi")).choices[0].message.content == "Hello there"
    if not model.startswith("anthropic"):  # There, it makes up a tool for a model that it does not know.
        assert City.model_validate_json(complete(user("Describe."), response_format=City).choices[0].message.content)
    # Its Ollama provider has no such error, whatever the server says.
    expected = litellm.BadRequestError if model.startswith("ollama") else litellm.ContextWindowExceededError
    try:
        complete(user("x" * 5000))
    except expected:
        print(model)


check("openai/local", f"{URL}/v1")
check("hosted_vllm/local", f"{URL}/v1")
check("anthropic/local", URL)
check("ollama_chat/local", URL)
