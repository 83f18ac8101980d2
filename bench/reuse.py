"""How much of a prompt is evaluated for an editor's next keystroke and a chat's next turn."""

import json
import urllib.request
from statistics import mean

from bench import report, servers
from bench.servers import LLAMA, TRIMTAB

FILE = "".join(f"def scale_{n}(value):\n    return value * {n} + offset\n\n\n" for n in range(30))
TYPED = "def total(values):"
QUESTIONS = ["Describe a harbour.", "And at night?", "Who works there?", "Name their tools."]


def ask(url, path, **body):
    """The reply's choice and usage, and how many tokens of the prompt were evaluated."""
    data = json.dumps({"temperature": 0, **body}).encode()
    with urllib.request.urlopen(
        urllib.request.Request(url + path, data, {"content-type": "application/json"})
    ) as reply:
        answer = json.load(reply)
    usage = answer["usage"]
    return answer["choices"][0], usage, usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]


def keystrokes(url):
    """For each request after the first: tokens in the prompt, new to the server, and evaluated."""
    prompts = [FILE + TYPED[:length] for length in range(1, len(TYPED) + 1)]
    replies = [ask(url, "/v1/completions", prompt=prompt, max_tokens=4) for prompt in prompts]
    return [(usage["prompt_tokens"], 1, evaluated) for _, usage, evaluated in replies[1:]]


def turns(url):
    messages, known, rows = [{"role": "system", "content": "Answer at length."}], 0, []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        choice, usage, evaluated = ask(url, "/v1/chat/completions", messages=messages, max_tokens=48)
        rows.append((usage["prompt_tokens"], usage["prompt_tokens"] - known, evaluated))
        messages.append({"role": "assistant", "content": choice["message"]["content"]})
        known = usage["total_tokens"]
    return rows[1:]


def main():
    rows = []
    for server, command in servers.commands(TRIMTAB, LLAMA).items():
        with servers.running(command) as url:
            cases = {"keystroke": keystrokes(url), "turn, at once": turns(url)}
        rows += [
            [name, server, *(float(mean(column)) for column in zip(*case, strict=True))] for name, case in cases.items()
        ]
    report.table("Tokens for the next request", ["next", "server", "prompt", "new", "evaluated"], sorted(rows))
    for name, server, _, new, evaluated in rows:
        if server == TRIMTAB:  # A reply's last token was drawn, but never evaluated.
            report.target(f"tokens evaluated beyond the new ones, {name}", evaluated - new, at_most=1)
