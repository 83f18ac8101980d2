import pytest
import typer

from trimtab import KnobError, Knobs, RequestError
from trimtab.cli.flags import with_knob_flags


def knobs_from(*arguments):
    seen, app = [], typer.Typer()

    @app.command()
    @with_knob_flags
    def command(*, knobs: Knobs):
        seen.append(knobs)

    app(list(arguments), standalone_mode=False)
    return seen[0]


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("", {}),
        ("--temperature .5 --top-k 4 --seed -7 -n 2", {"temperature": 0.5, "top_k": 4, "seed": -7, "n": 2}),
        ("--max-tokens 5 --min-p 1e-3", {"max_output_tokens": 5, "min_p": 0.001}),
        ("--ignore-eos --no-penalize-prompt", {"ignore_eos": True, "penalize_prompt": False}),
        ("--stop 1 --stop a,b --regex [0-9]", {"stop": ["1", "a,b"], "regex": "[0-9]"}),
        (
            "--order top_k,temperature --banned-tokens [1,2]",
            {"order": ["top_k", "temperature"], "banned_tokens": [1, 2]},
        ),
        ('--logit-bias {"5":-1} --logprobs-mode processed', {"logit_bias": {5: -1}, "logprobs_mode": "processed"}),
        (
            "--set answer_top_k=1 --set answer_stop=1 --set answer-stop=b",
            {"answer_top_k": 1, "answer_stop": ["1", "b"]},
        ),
    ],
)
def test_flags_give_the_same_knobs_as_python(line, values):
    assert knobs_from(*line.split()) == Knobs(**values)


def test_every_fault_is_listed_under_its_flag():
    with pytest.raises(KnobError) as caught:
        knobs_from("--top-p", "0", "--top-k", "5.0", "--temperature", "nan", "--set", "top_pp=1")
    assert {fault.key for fault in caught.value.faults} == {"--top-p", "--top-k", "--temperature", "top_pp"}


def test_a_knob_cannot_be_set_twice():
    with pytest.raises(RequestError, match="second time"):
        knobs_from("--top-k", "1", "--set", "top_k=2")


def test_a_constraint_can_come_from_a_file(tmp_path):
    path = tmp_path / "schema.json"
    path.write_bytes('{"type":\r\n"boolean"}'.encode("utf-16"))
    assert knobs_from("--json-schema", f"@{path}") == Knobs(json_schema={"type": "boolean"})
    with pytest.raises(RequestError, match="No such file"):
        knobs_from("--grammar", f"@{tmp_path}/absent")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n", "\n\n"])
def test_how_a_file_was_saved_is_no_part_of_its_constraint(tmp_path, encoding, ending):
    path = tmp_path / "constraint"
    for knob, text in (("regex", "(yes|no) "), ("grammar", 'root ::= "no"'), ("json_schema", '{"type": "null"}')):
        path.write_bytes((text + ending).encode(encoding))
        assert knobs_from(f"--{knob.replace('_', '-')}", f"@{path}") == Knobs(**{knob: text})
        assert knobs_from("--set", f"answer_{knob}=@{path}") == Knobs(**{f"answer_{knob}": text})
