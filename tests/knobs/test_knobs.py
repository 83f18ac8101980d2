import copy
import pickle
import subprocess
import sys

import pytest

from trimtab import KnobError, Knobs, register_step
from trimtab.knobs import steps

FULL = Knobs(max_tokens=5, stop="a", logit_bias={1: 2}, json_schema={"enum": [[1]]}, talker_top_k=3)


def test_one_error_lists_every_fault_as_the_caller_spelt_it():
    with pytest.raises(ValueError, match="temperature") as caught:
        Knobs(temperature="0.7", top_k=3, talker_tfs_z=2, topp=1, min_tokens=9, max_tokens=8, regex="a", ebnf="b")
    assert str(caught.value).split("; ") == [
        "temperature='0.7': must be a number ≥ 0",
        "talker_tfs_z=2: must be a number in (0, 1]",
        "topp=1: is not a knob",
        "did you mean top_p?",
        "min_tokens=9: must not exceed max_tokens=8",
        "ebnf='b': cannot be combined with regex",
        "give at most one constraint",
    ]
    assert (caught.value.param, caught.value.status) == ("temperature", 400)
    assert pickle.loads(pickle.dumps(caught.value)).faults == caught.value.faults


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"talker_min_tokens": 9, "max_tokens": 8}, "talker_min_tokens=9: must not exceed max_tokens=8"),
        ({"min_tokens": 9, "a_max_tokens": 8}, "min_tokens=9: must not exceed a_max_tokens=8"),
        ({"min_tokens": 9, "max_tokens": 8, "a_top_k": 1}, "min_tokens=9: must not exceed max_tokens=8"),
        (
            {"allowed_tokens": [1], "banned_tokens": [1, 2]},
            "allowed_tokens=(1,): are all in banned_tokens, which leaves nothing to draw",
        ),
    ],
)
def test_knobs_are_checked_together_in_every_stage(values, message):
    with pytest.raises(KnobError) as caught:
        Knobs(**values)
    assert str(caught.value) == message


def test_the_minimum_may_equal_the_maximum():
    assert Knobs(min_tokens=8, max_tokens=8).min_output_tokens == 8


def test_a_stage_wins_within_itself_only():
    knobs = Knobs(temperature=1.5, top_k=4, regex="a", talker_temperature=0.6, talker_choice=["b"], other_seed=None)
    talker = knobs.for_stage("talker")
    assert (knobs.temperature, knobs.stage, knobs.stages, knobs.constraint) == (1.5, "", ("talker",), "regex")
    assert talker.to_dict() == {"temperature": 0.6, "top_k": 4, "choice": ["b"]}
    assert (talker.stage, talker.stages, talker.spelling("temperature")) == ("talker", (), "talker_temperature")
    assert knobs.for_stage("thinker").to_dict() == {"temperature": 1.5, "top_k": 4, "regex": "a"}
    assert knobs.for_stage("thinker") != knobs.for_stage("coder")
    assert knobs.stage_keys("talker") == {"temperature": "talker_temperature", "choice": "talker_choice"}


@pytest.mark.parametrize("stage", ["", "Talker", "a b", "a_", None])
def test_a_stage_needs_a_plain_name(stage):
    with pytest.raises(KnobError, match=r"^stage="):
        Knobs().for_stage(stage)


@pytest.mark.parametrize(
    ("upper", "lower", "merged"),
    [
        ({"top_k": 0}, {"top_k": 40, "top_p": 0.9}, {"top_k": 0, "top_p": 0.9}),
        ({"top_k": None}, {"top_k": 40}, {"top_k": 40}),
        ({"max_tokens": 1}, {"max_output_tokens": 2}, {"max_output_tokens": 1}),
        ({"stop": []}, {"stop": "a"}, {"stop": []}),
        ({"top_k": 1}, {"a_top_k": 2, "a_min_p": 1}, {"top_k": 1, "a_min_p": 1}),
        ({"a_top_k": 1}, {"top_k": 2}, {"top_k": 2, "a_top_k": 1}),
        ({"regex": "a"}, {"choice": ["b"], "a_grammar": "c"}, {"regex": "a"}),
        ({"a_regex": "a"}, {"choice": ["b"]}, {"a_regex": "a", "choice": ["b"]}),
        ({"min_tokens": 20}, {"max_tokens": 16}, {"min_output_tokens": 20, "max_output_tokens": 20}),
        ({"max_tokens": 5}, {"min_tokens": 9, "a_min_tokens": 9}, {"max_output_tokens": 5}),
        ({"a_min_tokens": 20}, {"max_tokens": 16}, {"a_min_output_tokens": 20, "max_output_tokens": 20}),
        ({"min_tokens": 20}, {"a_max_tokens": 16}, {"min_output_tokens": 20, "a_max_output_tokens": 20}),
        ({"allowed_tokens": [1]}, {"banned_tokens": [1]}, {"allowed_tokens": [1]}),
    ],
)
def test_defaults_fill_gaps_and_never_contradict(upper, lower, merged):
    assert Knobs(**upper).over(Knobs(**lower)).to_dict() == merged


def test_replace_checks_again_and_none_unsets():
    knobs = Knobs(max_new_tokens=5, top_k=3).for_stage("a")
    assert knobs.replace(max_tokens=9, top_k=None) == Knobs(max_tokens=9).for_stage("a")
    with pytest.raises(KnobError, match="min_tokens=6: must not exceed max_new_tokens=5"):
        knobs.replace(min_tokens=6)


def test_ids_are_checked_against_a_vocabulary():
    knobs = Knobs(logit_bias={10: 1}, allowed_token_ids=[9], a_stop_token_ids=[10], dry_sequence_breakers=["a", [10]])
    knobs.check_ids(11)
    with pytest.raises(KnobError, match="token 10 does not exist; ids go from 0 to 9") as caught:
        knobs.check_ids(10)
    assert [fault.key for fault in caught.value.faults] == ["logit_bias", "dry_sequence_breakers", "a_stop_token_ids"]


def test_knobs_are_frozen_all_the_way_down():
    for change in (lambda: setattr(FULL, "top_k", 1), lambda: delattr(FULL, "stop"), lambda: FULL.stop.append("b")):
        with pytest.raises(AttributeError):
            change()
    for mapping in (FULL.logit_bias, FULL.json_schema, Knobs().logit_bias):
        with pytest.raises(TypeError, match="frozen"):
            mapping.update({2: 3})
    schema = {"enum": [1]}
    knobs = Knobs(json_schema=schema)
    schema["enum"].append(2)
    knobs.to_dict()["json_schema"]["enum"].append(3)
    assert knobs.json_schema == {"enum": (1,)}


@pytest.mark.parametrize("knobs", [FULL, FULL.for_stage("talker")])
def test_copies_are_equal(knobs):
    for twin in (pickle.loads(pickle.dumps(knobs)), copy.deepcopy(knobs), copy.copy(knobs), eval(repr(knobs))):
        assert twin == knobs
        assert hash(twin) == hash(knobs)


def test_knobs_that_act_differently_are_unequal():
    assert Knobs(top_k=0) != Knobs()  # One overrides a default, and the other does not.
    assert Knobs(json_schema={"const": 1}) != Knobs(json_schema={"const": True})
    assert Knobs(json_schema={"properties": {"a": {}, "b": {}}}) != Knobs(
        json_schema={"properties": {"b": {}, "a": {}}}
    )


def test_the_default_order_is_fixed():
    assert " ".join(steps.DEFAULT_ORDER) == (
        "bias repetition frequency dry temperature smoothing top_n_sigma top_k tail_free top_p min_p typical top_a "
        "epsilon eta xtc mirostat adaptive_p"
    )


def test_steps_that_are_on_run_listed_ones_first():
    knobs = Knobs(min_p=0.1, top_k=3, temperature=2, presence_penalty=1, top_p=1, adaptive_target=-0.5)
    assert knobs.steps == ("frequency", "temperature", "top_k", "min_p")
    assert knobs.replace(order=["min_p", "xtc", "top_k"]).steps == ("min_p", "top_k", "frequency", "temperature")
    assert knobs.replace(temperature=0).steps == ("frequency",)


def test_a_registered_step_can_be_ordered(request):
    request.addfinalizer(lambda: steps.CUSTOM_STEPS.pop("flip"))
    register_step("flip")(lambda logits, history: -logits)
    assert Knobs(order=["flip"], temperature=0).steps == ("flip",)
    for name, words in (("flip", "already registered"), ("top_k", "built-in"), ("Flip", "lower-case")):
        with pytest.raises(ValueError, match=words):
            register_step(name)


def test_presets_never_change():
    assert Knobs.preset("llamacpp") == Knobs(
        temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, penalty_window=64, dry_penalty_last_n=64, count_prompt=True,
        order=["bias", "repetition", "frequency", "dry", "top_n_sigma", "top_k", "typical", "top_p", "min_p", "xtc",
               "temperature"],
    )  # fmt: skip
    assert Knobs.preset("llamasharp") == Knobs(
        temperature=0.75, repetition_penalty=1.1, frequency_penalty=0.1, presence_penalty=0.1, penalize_newline=False,
        top_k=0, tail_free_z=1, typical_p=1, top_p=1, min_p=0,
        order=["bias", "repetition", "frequency", "top_k", "tail_free", "typical", "top_p", "min_p", "temperature"],
    )  # fmt: skip
    with pytest.raises(KnobError, match="must be one of llamacpp, llamasharp"):
        Knobs.preset("creative")


def test_knobs_need_only_the_standard_library():
    code = (
        "import sys; before = set(sys.modules); import trimtab; trimtab.Knobs(top_k=1);"
        "print({name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "{'trimtab'}"


def test_a_ban_that_a_bias_implies_adds_to_those_of_each_stage_below():
    implied = Knobs.spelt({"banned_tokens": [1]}, {"banned_tokens": "logit_bias"})
    merged = implied.over(Knobs(banned_tokens=[2], answer_banned_tokens=[3])).over(Knobs(banned_tokens=[4]))
    assert [set(merged.for_stage(stage).banned_tokens) for stage in ("reasoning", "answer")] == [{1, 2}, {1, 3}]
