"""A stand-in for a vLLM server that costs almost nothing: `python -m bench.upstream PORT`.

It streams `max_completion_tokens` tokens at once; or, if the message is a number, that many seconds apart.
Each token's text is the time at which it was sent.
"""

import asyncio
import json
import sys
import time

from aiohttp import web

MODEL = "stand-in"


def _event(choices, count):
    usage = {"prompt_tokens": 9, "completion_tokens": count, "total_tokens": 9 + count}
    head = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 0, "model": MODEL}
    return f"data: {json.dumps(head | {'choices': choices, 'usage': usage})}\n\n".encode()


async def _chat(request):
    body = await request.json()
    count, gap = body["max_completion_tokens"], float(body["messages"][0]["content"])
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for sent in range(1, count + 1):
        if gap:
            await asyncio.sleep(gap)
        delta = {"content": f"{time.time():.6f} "}
        choice = {"index": 0, "delta": delta, "finish_reason": "length" if sent == count else None}
        await response.write(_event([choice], sent))
    await response.write_eof(_event([], count) + b"data: [DONE]\n\n")
    return response


async def _models(request):
    return web.json_response({"object": "list", "data": [{"id": MODEL, "max_model_len": 4096}]})


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", _chat), web.get("/v1/models", _models)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), backlog=1024, print=None, access_log=None)
