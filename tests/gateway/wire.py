"""What each kind of upstream sends. The shapes follow their sources, and for two of them, their real replies."""

import json

MODEL, CONTEXT, PROMPT_TOKENS = "stand-in", 4096, 7
CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
MOST_OUTPUT = 2048  # Of the hosted models.
DONE = b"data: [DONE]\n\n"


def event(data):
    return f"data: {json.dumps(data, ensure_ascii=False)}\n\n".encode()


def line(data):
    return f"{json.dumps(data, ensure_ascii=False)}\n".encode()


def usage(count, prompt=PROMPT_TOKENS):
    return {"prompt_tokens": prompt, "completion_tokens": count, "total_tokens": prompt + count}


def delta(finish_reason=None, **fields):
    return event({"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]})


def pages(dialect):
    """The replies to all but requests to generate, by path."""
    models = {"object": "list", "data": [{"id": MODEL, "object": "model"}]}
    if dialect == "ollama":
        return {
            "/api/version": {"version": "0.24.0"},
            "/api/tags": {"models": [{"name": MODEL}]},
            "/api/show": {"parameters": 'stop    "<end>"', "capabilities": ["completion", "tools", "insert"]},
            "/api/ps": {"models": [{"name": MODEL, "context_length": CONTEXT}]},
        }
    if dialect == "tgi":
        tokens = [{"id": 1, "text": "a", "start": 0, "stop": 1}] * PROMPT_TOKENS
        return {
            "/health": {},
            "/info": {"model_id": MODEL, "max_total_tokens": CONTEXT, "max_concurrent_requests": 128},
            "/tokenize": tokens,
            "/chat_tokenize": {"tokenize_response": tokens, "templated_text": "a"},
        }
    if dialect == "llamacpp":
        models["data"][0]["meta"] = {"n_vocab": 1000}
        props = {"default_generation_settings": {"n_ctx": CONTEXT}, "chat_template_caps": {"supports_tools": True}}
        return {"/health": {"status": "ok"}, "/props": props, "/v1/models": models}
    if dialect == "anthropic":
        return {"/v1/models": {"data": [{"id": MODEL, "max_input_tokens": CONTEXT, "max_tokens": MOST_OUTPUT}]}}
    if dialect != "openai":
        models["data"][0]["max_model_len"] = CONTEXT
    return {"/health": {}, "/v1/models": models, "/tokenize": {"count": PROMPT_TOKENS}}


def vllms_refusal(body, plugin):
    if plugin and "trimtab_probe" in body.get("vllm_xargs", {}):
        return f"Trimtab's plug-in is loaded: {json.dumps(plugin)}"
    if not plugin and body.get("routed_experts_prompt_start"):
        return "routed_experts_prompt_start must be between 0 and the prompt length (1), inclusive."
    return None


def stream(path, body, texts, length=False):
    """The events that carry these tokens' texts, and then an end token unless the reply ends by `length`."""
    if path in (CHAT, COMPLETIONS):
        return list(_openai(path, body, texts, length))
    if path == MESSAGES:
        return list(map(event, _anthropic(texts, length)))
    writer = _tgi if path == "/generate_stream" else _ollama if path.startswith("/api/") else _llamacpp
    return list(writer(path, body, texts, length))


def _scored(text, **more):
    own = {"token": text, "logprob": -0.5, "bytes": list(text.encode()), **more}
    return own | {"top_logprobs": [own, {"token": "other", "logprob": -2.0, "bytes": list(b"other"), **more}]}


def _openai(path, body, texts, length):
    options = body.get("stream_options", {})

    def chunk(count, text, reason=None):
        choice = {"index": 0, "finish_reason": reason, "logprobs": None}
        choice |= {"delta": {"content": text}} if path == CHAT else {"text": text}
        if text and path == CHAT and (body.get("logprobs") or body.get("n_probs")):
            choice["logprobs"] = {"content": [_scored(text)]}
        elif text and path == COMPLETIONS and body.get("logprobs") is not None:
            top = [{"other": -2.0, text: -0.5}]
            choice["logprobs"] = {"tokens": [text], "token_logprobs": [-0.5], "top_logprobs": top, "text_offset": [0]}
        fields = {"choices": [choice], "usage": usage(count) if options.get("continuous_usage_stats") else None}
        if body.get("timings_per_token") and count:
            fields["timings"] = {"cache_n": 1, "prompt_n": PROMPT_TOKENS - 1, "predicted_n": count}
        return event(fields)

    if path == CHAT:
        yield delta(role="assistant", content=None)
    for count, text in enumerate(texts, 1):
        yield chunk(count, text)
    yield chunk(len(texts) + (not length), "", "length" if length else "stop")
    if options.get("include_usage"):
        yield event({"choices": [], "usage": usage(len(texts) + (not length))})
    yield DONE


def _anthropic(texts, length):
    counts = {"input_tokens": PROMPT_TOKENS - 1, "cache_read_input_tokens": 1, "output_tokens": 1}
    yield {"type": "message_start", "message": {"usage": counts}}
    for text in texts:
        yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
    ending = {"stop_reason": "max_tokens" if length else "end_turn"}
    yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": len(texts) + (not length)}}
    yield {"type": "message_stop"}


def calls(dialect, *made):
    """A function of a stream's events, which puts these calls, each a name and its arguments, in the text's place."""
    if dialect == "ollama":
        whole = [{"function": {"name": name, "arguments": arguments}} for name, arguments in made]
        return lambda events: [line({"message": {"tool_calls": whole}}), events[-1]]
    pieces = []
    for index, (name, arguments) in enumerate(made):
        function = {"name": name, "arguments": json.dumps(arguments)}
        if dialect == "anthropic":
            pieces.append(event({"index": index, "content_block": {"type": "tool_use", "id": "t", "name": name}}))
            pieces.append(event({"index": index, "delta": {"partial_json": function["arguments"]}}))
        else:
            pieces.append(delta(tool_calls=[{"index": index, "id": f"id{index}", "function": function}]))
    return lambda events: [events[0], *pieces, *events[-2 if dialect == "anthropic" else -3 :]]


def _tgi(path, body, texts, length):
    every = texts if length else [*texts, "</s>"]
    for count, text in enumerate(every, 1):
        token = {"id": count, "text": text, "logprob": -0.5, "special": text.startswith("<") and text.endswith(">")}
        fields = {"index": count, "token": token, "generated_text": None, "details": None}
        if body["parameters"].get("top_n_tokens"):
            fields["top_tokens"] = [token, token | {"text": "other", "logprob": -2.0}]
        if count == len(every):
            fields["generated_text"] = "".join(texts)
            details = {"generated_tokens": count, "input_length": PROMPT_TOKENS, "seed": None}
            if body["parameters"].get("details"):
                fields["details"] = details | {"finish_reason": "length" if length else "eos_token"}
        yield event(fields).replace(b"data: ", b"data:", 1)


def _llamacpp(path, body, texts, length):
    counts = {}
    for count, text in enumerate(texts if length else [*texts, ""], 1):
        counts = {"tokens_predicted": count, "tokens_evaluated": PROMPT_TOKENS}
        scores = {"completion_probabilities": [_scored(text, id=count)]} if body.get("n_probs") else {}
        yield event({"content": text, "tokens": [count], "stop": False, **counts, **scores})
    yield event({"content": "", "tokens": [], "stop": True, "stop_type": "limit" if length else "eos", **counts})


def _ollama(path, body, texts, length):
    def holding(text):
        return {"message": {"role": "assistant", "content": text}} if path == "/api/chat" else {"response": text}

    for text in texts if body["stream"] else ():
        yield line(holding(text) | {"done": False} | ({"logprobs": [_scored(text)]} if body.get("logprobs") else {}))
    counts = {"prompt_eval_count": PROMPT_TOKENS, "eval_count": len(texts) + (not length)}
    yield line(holding("") | {"done": True, "done_reason": "length" if length else "stop", **counts})
