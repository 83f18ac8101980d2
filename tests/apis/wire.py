"""A small client for routes of any dialect, and what several tests send."""

import json

import httpx

ASK = [{"role": "user", "content": "Name a tree."}]
WEATHER = {
    "name": "weather",
    "parameters": {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]},
}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
# For each route that generates: a body with a prompt, and the object that holds the knobs.
GENERATING = {
    "chat": ("/v1/chat/completions", {"messages": ASK}, None),
    "completions": ("/v1/completions", {"prompt": "Say:"}, None),
    "responses": ("/v1/responses", {"input": "Say:"}, None),
    "anthropic": ("/v1/messages", {"messages": ASK}, None),
    "mistral": ("/v1/fim/completions", {"prompt": "a", "suffix": "b"}, None),
    "llamacpp": ("/completion", {"prompt": "Say:"}, None),
    "infill": ("/infill", {"input_prefix": "a", "input_suffix": "b"}, None),
    "ollama-generate": ("/api/generate", {"prompt": "Say:", "stream": False}, "options"),
    "ollama-chat": ("/api/chat", {"messages": ASK, "stream": False}, "options"),
    "tgi": ("/", {"inputs": "Say:"}, "parameters"),
    "sglang": ("/generate", {"text": "Say:"}, "sampling_params"),
}


def with_knobs(name, **knobs):
    """The path and body of a request to one of `GENERATING`."""
    path, body, holder = GENERATING[name]
    return path, body | ({holder: knobs} if holder else knobs)


def _not_json(constant):
    raise AssertionError(f"{constant} in a reply")


def loads(text):
    return json.loads(text, parse_constant=_not_json)


def messages_in(text):
    """The JSON messages of a reply, be it server-sent events, lines of JSON or one value."""
    lines = (line.removeprefix("data: ") for line in text.split("\n"))
    return [loads(line) for line in lines if line.startswith(("{", "[")) and line != "[DONE]"]


def values_of(key, data):
    """Every value that `key` has, at any depth."""
    if isinstance(data, list):
        return [value for item in data for value in values_of(key, item)]
    if not isinstance(data, dict):
        return []
    return [data[key]] if key in data else values_of(key, list(data.values()))


class Wire(httpx.Client):
    def __init__(self, url):
        super().__init__(base_url=url, timeout=120, trust_env=False)
        self.url = url

    def send_json(self, path, body):
        return self.post(path, content=json.dumps(body), headers={"content-type": "application/json"})

    def reply(self, path, body=None, /, **fields):
        response = self.send_json(path, (body or {}) | fields)
        assert response.status_code == 200, response.text
        return loads(response.text)

    def events(self, path, body=None, /, **fields):
        response = self.send_json(path, (body or {}) | fields | {"stream": True})
        assert response.status_code == 200, response.text
        return messages_in(response.text)

    def refusal(self, path, body=None, /, **fields):
        """The message of a 400."""
        response = self.send_json(path, (body or {}) | fields)
        assert response.status_code == 400, response.text
        error = response.json().get("error") or response.json()
        return error if isinstance(error, str) else error["message"]
