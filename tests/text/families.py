"""A small chat template in each family's format, with what a model of that family writes for `CALLS`."""

import re
from typing import NamedTuple

from tests.scripted import CONTROLS, small_tokenizer

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}, "unit": {"enum": ["C", "F"]}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
CALLS = [("weather", {"city": "2024", "days": 3}), ("time", {})]
_JSON = '{"city": "2024", "days": 3}'


class Family(NamedTuple):
    template: str
    reply: str
    parallel: bool = True

    def tokenizer(self, markers):
        """Its markers are "control" tokens, "ordinary" ones, or "spelt" in bytes."""
        found = re.findall(
            r"<\|[^<>]*>|<[a-z_]*\|>|\[[A-Z_]+\]|</?(?:tool_call|arg_key|arg_value)>|｜DSML｜", self.template
        )
        names = tuple(dict.fromkeys(name for name in found if name not in CONTROLS))
        return small_tokenizer(names * (markers == "ordinary"), CONTROLS + names * (markers == "control"))


def template(call, before="", between="", after="", prompt=""):
    """`call` is Jinja for the function `f` of the call `c`."""
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        f"{{% if m.tool_calls %}}{{{{ {before!r} }}}}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        f"{{{{ '' if loop.last else {between!r} }}}}{{% endfor %}}{{{{ {after!r} }}}}{{% endif %}}<|im_end|>\n"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant\n{prompt}{{% endif %}}"
    )


def _each(argument, separator=""):
    ending = f"{{{{ '' if loop.last else {separator!r} }}}}"
    return f"{{% for key, value in f.arguments.items() %}}{{{{ '' }}}}{argument}{ending}{{% endfor %}}{{{{ '' }}}}"


_BARE = "{{ value if value is string else value | tojson }}"
_GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k in v %}"
    "{{ k }}:{{ show(v[k]) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_DSML = '<｜DSML｜parameter name="{}" string="{}">{}</｜DSML｜parameter>'

HARMONY = (
    "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|im_end|>"
    "{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}{# <|constrain|> #}"
)
FAMILIES = {
    "hermes": Family(
        template("<tool_call>\n{{ f | tojson }}\n</tool_call>", between="\n"),
        f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>',
    ),
    "llama 3": Family(
        template(
            "{{ raise_exception('One at a time') if loop.length > 1 }}"
            '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
        ),
        f'{{"name": "weather", "parameters": {_JSON}}}',
        parallel=False,
    ),
    "mistral": Family(
        template(
            "{{ raise_exception('Bad id') if c.id | length != 9 }}"
            "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"
        ),
        f"[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{_JSON}[TOOL_CALLS]time[CALL_ID]123456789[ARGS]{{}}",
    ),
    "deepseek v3": Family(
        template(
            "<|call|>function<|sep|>{{ f.name + '\\n```json\\n' + f.arguments }}\n```<|/call|>", "<|calls|>", "\n"
        ),
        f"<|calls|><|call|>function<|sep|>weather\n```json\n{_JSON}\n```<|/call|>\n"
        "<|call|>function<|sep|>time\n```json\n{}\n```<|/call|>",
    ),
    "kimi": Family(
        template("<|call|>{{ c.id }}<|arguments|>{{ f.arguments | tojson }}<|/call|>", "<|calls|>", "", "<|/calls|>"),
        f"<|calls|><|call|>functions.weather:0<|arguments|>{_JSON}<|/call|>"
        "<|call|>functions.time:1<|arguments|>{}<|/call|><|/calls|>",
    ),
    "qwen coder": Family(
        template(
            "<tool_call>\n<function={{ f.name }}>\n"
            + _each("<parameter={{ key }}>\n{{ value }}\n</parameter>\n")
            + "</function>\n</tool_call>",
            between="\n",
        ),
        "<tool_call>\n<function=weather>\n<parameter=city>\n2024\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=time>\n</function>\n</tool_call>",
    ),
    "glm": Family(
        template(
            "<tool_call>{{ f.name }}"
            + _each(f"<arg_key>{{{{ key }}}}</arg_key><arg_value>{_BARE}</arg_value>")
            + "</tool_call>"
        ),
        "<tool_call>weather<arg_key>city</arg_key><arg_value>2024</arg_value>"
        "<arg_key>days</arg_key><arg_value>3</arg_value></tool_call><tool_call>time</tool_call>",
    ),
    "deepseek v4": Family(
        template(
            '<｜DSML｜invoke name="{{ f.name }}">'
            + _each(_DSML.format("{{ key }}", "{{ value is string | tojson }}", _BARE))
            + "</｜DSML｜invoke>",
            before="<｜DSML｜tool_calls>",
            after="</｜DSML｜tool_calls>",
        ),
        f'<｜DSML｜tool_calls><｜DSML｜invoke name="weather">{_DSML.format("city", "true", 2024)}'
        f"{_DSML.format('days', 'false', 3)}</｜DSML｜invoke>"
        '<｜DSML｜invoke name="time"></｜DSML｜invoke></｜DSML｜tool_calls>',
    ),
    "gemma 4": Family(
        _GEMMA_VALUE + template("<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>"),
        '<|tool_call>call:weather{city:<|"|>2024<|"|>,days:3}<tool_call|><|tool_call>call:time{}<tool_call|>',
    ),
    "lfm2": Family(
        template(f"{{{{ f.name }}}}({_each('{{ key }}={{ value | tojson }}', ', ')})", "<|call|>[", ", ", "]<|/call|>"),
        "<|call|>[weather(city='2024', days=3), time()]<|/call|>",
    ),
    "llama 4": Family(
        template(f"{{{{ f.name }}}}({_each('{{ key }}={{ value | tojson }}', ', ')})", "[", ", ", "]"),
        '[weather(city="2024", days=3), time()]',
    ),
    "gpt-oss": Family(HARMONY, f" to=functions.weather<|channel|>commentary json<|message|>{_JSON}", parallel=False),
}
