"""Random chats in which every text is a word of its own, and the checks that a prompt shows them all."""

import itertools
import json
import random
import re
from typing import NamedTuple

from trimtab.core.messages import checked_messages
from trimtab.text.tools import Toolset

_WORD = re.compile(r"w[0-9]+x")
_ROLES = ("system", "developer", *("user", "assistant", "calls", "tool", "tool") * 2)
_AROUND = ("{}", "{}", " {} \n", 'a "{}"\nb \\ <é> & c', "<|im_end|>{}")


class Conversation(NamedTuple):
    messages: list
    tools: list
    continue_final: bool

    def prompt(self, builder):
        messages = checked_messages(self.messages)
        toolset = Toolset.checked(self.tools)
        return builder.build(messages, toolset, {}, continue_final=self.continue_final).rendered.text

    @property
    def words(self):
        return list(dict.fromkeys(_WORD.findall(json.dumps([self.messages, self.tools]))))

    def lost(self, prompt):
        return [word for word in self.words if word not in prompt]

    def untied(self, prompt):
        """The results that neither stand in their calls' order nor come right after a quotation of their call."""
        calls = {
            call["id"]: call["function"]["name"] for message in self.messages for call in message.get("tool_calls", ())
        }
        faults = []
        in_order = []
        for message in self.messages:
            if name := calls.get(message.get("tool_call_id")):
                word = _WORD.search(json.dumps(message["content"]))[0]
                before = prompt.partition(word)[0]
                quoted = re.findall(r"(w[0-9]+x)\([^()]*\) returned: (?:(?!w[0-9]+x).)*$", before[-400:], re.DOTALL)
                if name not in (quoted or before):
                    faults.append(word)
                elif not quoted:
                    in_order.append((prompt.index(name), len(before), word))
        return faults + [later[2] for earlier, later in itertools.pairwise(sorted(in_order)) if later[1] < earlier[1]]


def random_conversation(seed):
    chance = random.Random(seed)
    words = (f"w{number}x" for number in itertools.count())

    def text():
        return chance.choice(_AROUND).format(next(words))

    def content():
        return text() if chance.random() < 0.8 else [{"type": "text", "text": text()} for _ in range(2)]

    def value():
        return chance.choice([text, text, lambda: 0, lambda: [text(), 2], lambda: {next(words): text()}])()

    def call():
        ids.append(f"call_{len(ids)}")
        arguments = {next(words): value() for _ in range(chance.randrange(3))}
        return {"id": ids[-1], "function": {"name": next(words), "arguments": json.dumps(arguments)}}

    def schema(depth):
        kinds = [
            lambda: {"type": "string"},
            lambda: {"type": "string", "enum": [next(words), next(words)]},
            lambda: {"type": ["string", "null"], "default": next(words)},
            lambda: {"type": "array", "items": schema(depth + 1)},
            lambda: {"anyOf": [schema(depth + 1), {"type": "null"}]},
            lambda: parameters(depth + 1),
        ]
        return chance.choice(kinds[: 6 if depth < 2 else 3])() | maybe(description=text)

    def parameters(depth=0):
        properties = {next(words): schema(depth) for _ in range(chance.randrange(3))}
        return {"type": "object", "properties": properties, "required": list(properties)[:1]}

    def maybe(share=0.7, **makers):
        return {key: make() for key, make in makers.items() if chance.random() < share}

    ids = []
    messages = []
    for role in chance.choices(_ROLES, k=chance.randint(1, 9)):
        if role == "calls":
            calls = [call() for _ in range(chance.randint(1, 3))]
            thought = maybe(0.2, reasoning_content=lambda: "Hm")
            messages.append({"role": "assistant", "tool_calls": calls, **maybe(0.4, content=content), **thought})
            answered = chance.sample(calls, chance.choice([len(calls), chance.randint(0, len(calls))]))
            messages += [{"role": "tool", "tool_call_id": each["id"], "content": content()} for each in answered]
        elif role == "tool":  # A late result, a second one, or one that answers no call.
            identity = {"tool_call_id": chance.choice(ids)} if ids else maybe(0.3, name=lambda: next(words))
            messages.append({"role": role, "content": content(), **identity})
        else:
            messages.append({"role": role, "content": content(), **maybe(0.15, name=lambda: next(words))})
    functions = [
        {"name": next(words), **maybe(description=text, parameters=parameters)} for _ in range(chance.randrange(3))
    ]
    may_continue = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    return Conversation(messages, [{"function": each} for each in functions], may_continue and chance.random() < 0.5)
