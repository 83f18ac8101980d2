import pytest

from trimtab import KnobError, Knobs
from trimtab.knobs.names import SPELLINGS, likely_knob, parse_key

LIMITS = ["max_output_tokens", "max_new_tokens", "max_completion_tokens", "max_tokens"]
# Fields that clients of OpenAI, Anthropic, vLLM, SGLang, TGI, llama.cpp, Ollama and their proxies send.
HONEST_FIELDS = """
    model messages prompt suffix input inputs text stream stream_options tools tool_choice parallel_tool_calls user
    metadata store echo best_of response_format reasoning reasoning_effort think thinking speed system template raw
    format options keep_alive images details watermark truncate decoder_input_details return_full_text top_n_tokens
    return_logprob return_logprobs prompt_logprobs logprob_start_len stop_regex rid lora_path id_slot cache_prompt
    n_keep n_probs n_indent n_discard num_keep num_ctx num_gpu samplers t_max_predict_ms timings_per_token max_length
    max_input_tokens max_prompt_tokens max_tool_calls max_retries max_time min_length skew tags timeout provider route
    session_id trace_id include instructions dynamic_temperature encoder_repetition_penalty cache_salt mode stats
""".split()  # noqa: SIM905


@pytest.mark.parametrize("stage", ["", "talker_"])
@pytest.mark.parametrize("best", range(len(LIMITS)))
def test_length_aliases_have_a_precedence_and_warn_when_unequal(best, stage):
    given = {stage + key: 10 + rank for rank, key in reversed(list(enumerate(LIMITS))) if rank >= best}
    knobs = Knobs(**given)
    assert knobs.to_dict() == {f"{stage}max_output_tokens": 10 + best}
    assert knobs.spelling(f"{stage}max_output_tokens") == stage + LIMITS[best]
    assert knobs.warnings == tuple(
        f"{stage}{LIMITS[best]}={10 + best} wins over its alias {stage}{LIMITS[rank]}={10 + rank}"
        for rank in range(best + 1, len(LIMITS))
    )


def test_equal_or_null_aliases_do_not_warn():
    knobs = Knobs(max_output_tokens=None, max_new_tokens=5, max_tokens=5)
    assert (knobs.max_output_tokens, knobs.warnings) == (5, ())


def test_an_alias_that_loses_is_still_checked():
    with pytest.raises(KnobError, match=r"^max_tokens=0: "):
        Knobs(max_new_tokens=5, max_tokens=0)


def test_the_other_aliases():
    given = Knobs(min_tokens=1, min_new_tokens=2, no_stop_trim=True, ebnf="g", sampling_seed=3, tfs_z=0.5)
    assert given == Knobs(min_output_tokens=2, include_stop=True, grammar="g", seed=3, tail_free_z=0.5)


def test_a_known_name_is_never_split():
    for spelling, meaning in SPELLINGS.items():
        assert parse_key(spelling) == ("", *meaning)
        for stage in ("talker", "code_predictor", "stage2"):
            assert parse_key(f"{stage}_{spelling}") == (stage, *meaning)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("temprature", "temperature"),
        ("Temperature", "temperature"),
        ("temp", "temperature"),
        ("topP", "top_p"),
        ("top-k", "top_k"),
        ("top_n", "top_k"),
        ("max_token", "max_tokens"),
        ("maxOutputTokens", "max_output_tokens"),
        ("repitition_penalty", "repetition_penalty"),
        ("presense_penalty", "presence_penalty"),
        ("sede", "seed"),
        ("stops", "stop"),
        ("repeat_last_n", "penalty_window"),
        ("dry_penalty_lst_n", "dry_penalty_last_n"),
        ("top_p_min_keep", "min_keep"),
        ("guided_regex", "regex"),
        ("reasoning_temprature", "reasoning_temperature"),
        ("talker_dry_penalty_lst_n", "talker_dry_penalty_last_n"),
    ],
)
def test_a_near_miss_names_the_likely_knob(typed, meant):
    with pytest.raises(KnobError) as caught:
        Knobs(**{typed: 1})
    assert str(caught.value) == f"{typed}=1: is not a knob; did you mean {meant}?"


def test_honest_fields_are_neither_knobs_nor_near_misses():
    assert [field for field in HONEST_FIELDS if parse_key(field) or likely_knob(field)] == []


@pytest.mark.parametrize(
    "key", ["talker_repeat_last_n", "_top_k", "a__top_k", "Talker_top_k", "2_top_k", "sampling_sampling_seed", ""]
)
def test_what_only_looks_like_a_stage_is_refused(key):
    with pytest.raises(KnobError, match="is not a knob"):
        Knobs(**{key: 1})


def test_stages_are_bounded():
    assert len(Knobs(**{f"s{index}_top_k": 1 for index in range(64)}).stages) == 64
    with pytest.raises(KnobError, match=r"^s64_top_k=1: makes more than 64 stages$"):
        Knobs(**{f"s{index}_top_k": 1 for index in range(10_000)})
