"""Whatever the text, reading and explaining it ends in a result or a RequestError.

With atheris installed, `python -m tests.settings.fuzzing -max_total_time=60` searches by coverage.
"""

import json
import re
import sys
import tempfile

from tests.settings import SAMPLES

TEXTS = {path.name: path.read_text(encoding="utf-8") for path in sorted(SAMPLES.iterdir())}
VALUES = r"""
    null true false 0 -1 1 2 0.5 1e308 1e999 NaN -Infinity 99999999999999999999999 "" "a" "\ud800" "[1]" "\"\"" [] {}
    [0] [[]] [[1,2]] [null] ["a"] [{}] {"a":1} {"1":1} [{"text":"[1]"}] "0.5" 010 no 1:30 0,5 2025-01-01
""".split()  # noqa: SIM905
SCRAPS = [*"[]{}:,=#\"'\\\n\t -.?|>!%\0\ufeff\u2028é", '"""', "&a ", "*a", "<<: ", "---\n", "PARAMETER ", *VALUES]
_KEY = re.compile(r"[a-z_]{3,}(?=\"?(?::| =| [-\d]))")
_VALUE = re.compile(r"(?<=[:=] )(?:\[[^][]*\]|\{[^{}]*\}|\"(?:[^\"\\]|\\.)*\"|[-\w.]+)")
KEYS = sorted({key for text in TEXTS.values() for key in _KEY.findall(text)})
KEYS += "preset samplers sampler_order openai_max_tokens inputs parameters prompt sampling_params n_predict".split()  # noqa: SIM905


def mutated(random):
    """A sample with a few changes, most of which keep its syntax so that they reach the readers behind it."""
    name = random.choice(sorted(TEXTS))
    text = TEXTS[name]
    for _ in range(random.randint(1, 3)):
        pattern, choices = random.choice([(_KEY, KEYS), (_VALUE, VALUES), (_VALUE, VALUES), (r"(?s).{0,3}?", SCRAPS)])
        if spots := list(re.finditer(pattern, text)):
            start, end = random.choice(spots).span()
            text = text[:start] + random.choice(choices) + text[end:]
    return text, random.choice([name, name, "input"])


def survives(text, name):
    """Whether the text was accepted. Anything but a RequestError escapes."""
    # Imported late, so that atheris can instrument them first.
    from trimtab import Knobs, RequestError
    from trimtab.apis.settings import parse_settings
    from trimtab.apis.settings.explanation import explain

    try:
        settings = parse_settings(text, name)
    except RequestError as error:
        assert str(error).startswith(name)
        return False
    json.dumps(explain(settings), allow_nan=False)
    assert Knobs(**settings.effective.to_dict()) == settings.effective
    return True


def search_by_coverage():
    import atheris

    with atheris.instrument_imports(include=["trimtab"]):
        import trimtab.apis.settings.explanation
        import trimtab.apis.settings.strict_yaml  # noqa: F401

    with tempfile.TemporaryDirectory() as found:
        arguments = [*sys.argv, "-timeout=20", f"-artifact_prefix={tempfile.gettempdir()}/", found, str(SAMPLES)]
        atheris.Setup(arguments, lambda data: survives(data.decode(errors="replace"), "input"))
        atheris.Fuzz()


if __name__ == "__main__":
    search_by_coverage()
