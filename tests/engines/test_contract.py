"""What the scheduler relies on, from both engines and from each kind of cache."""

import random

import numpy as np
import pytest

from tests.engines import tiny
from tests.engines.calls import decode, prefill
from trimtab.errors import GenerationError
from trimtab.local.engines.costs import ON_GPU
from trimtab.local.engines.protocol import Run

NETWORKS = {
    "gpt2": {},
    "gemma3_text": {"sliding_window": 6, "head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 64},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 4, "is_encoder_decoder": False},
}
KINDS = [
    *(f"llamacpp-{kind}" for kind in ("llama", "gemma2", "mamba")),
    *(f"transformers-{kind}" for kind in ("llama", *NETWORKS)),
]
RECURRENT = ("mamba", "lfm2")


@pytest.fixture
def engine(request, checkpoint, opened, tmp_path):
    name, kind = request.param.split("-")
    if kind == "llama":
        return opened(checkpoint, engine=name)
    if name == "transformers":
        tiny.write_network(tmp_path / kind, kind, **tiny.SIZES | NETWORKS[kind])
        return opened(tmp_path / kind, engine=name)
    return opened(tiny.write_gguf(tmp_path / kind, kind))


every_kind = pytest.mark.parametrize("engine", KINDS, indirect=True)
both = pytest.mark.parametrize("engine", ["llamacpp-llama", "transformers-llama"], indirect=True)


def assert_logits_of(engine, tokens, rows):
    """Against one pass over all the tokens, in the last slot, which the tests keep free."""
    engine.truncate(engine.slots - 1, 0)
    expected = prefill(engine, engine.slots - 1, 0, tokens, every_row=True)[-len(rows) :]
    tolerance = 1e-4 if engine.name == "transformers" else 0.03  # llama.cpp rounds activations and its cache.
    np.testing.assert_allclose(rows, expected, atol=tolerance * abs(expected).max())


@every_kind
def test_any_order_of_calls_gives_the_logits_of_one_pass(engine, request):
    chance, held = random.Random(7), [[], [], []]
    for _ in range(40):
        action, slot = chance.choice(["prefill", "decode", "decode", "truncate", "copy"]), chance.randrange(3)
        if action == "truncate" or max(map(len, held)) > 48:
            slot = max(range(3), key=lambda slot: len(held[slot]))
            length = chance.randrange(len(held[slot]) + 1)
            kept = engine.truncate(slot, length)
            may_forget = any(kind in request.node.name for kind in (*RECURRENT, "gemma2"))
            assert kept == length or (may_forget and kept < length)
            del held[slot][kept:]
        elif action == "copy":
            source = chance.randrange(3)
            engine.copy(source, slot)
            held[slot] = held[source].copy()
        elif action == "prefill":
            tokens, every_row = tiny.tokens(chance.randint(1, 12), chance.randrange(999)), chance.random() < 0.5
            rows = prefill(engine, slot, len(held[slot]), tokens, every_row=every_row).copy()
            assert (rows.shape, rows.dtype) == ((len(tokens) if every_row else 1, len(engine.tokenizer)), np.float32)
            held[slot] += tokens
            assert_logits_of(engine, held[slot], rows)
        else:
            slots = sorted(chance.sample(range(3), chance.randint(1, 3)))
            for _ in range(chance.choice([1, 2, 6])):
                steps = [(slot, len(held[slot]), chance.randrange(tiny.VOCAB)) for slot in slots]
                rows = decode(engine, steps)
                for slot, _, token in steps:
                    held[slot].append(token)
            for slot, row in zip(slots, rows, strict=True):
                assert_logits_of(engine, held[slot], row[None])


@every_kind
def test_runs_of_any_lengths_may_be_evaluated_together(engine):
    chance, held = random.Random(3), [[], [], []]
    for _ in range(6):
        texts = {slot: tiny.tokens(chance.choice([1, 1, 2, 5]), chance.randrange(999)) for slot in (2, 0, 1)}
        runs = [Run(slot, len(held[slot]), text, chance.randint(1, len(text))) for slot, text in texts.items()]
        assert sorted(run for group in engine.passes(runs) for run in group) == sorted(runs)
        for run, rows in zip(runs, [rows.copy() for rows in engine.evaluate(runs)], strict=True):
            held[run.slot] += run.tokens
            assert len(rows) == run.outputs
            assert_logits_of(engine, held[run.slot], rows)


@pytest.mark.parametrize(
    ("held", "lengths", "expected"),
    [
        (9, (1, 3, 1, 3), [[1, 3, 0, 2]]),
        (0, (20, 20, 20, 20), [[0, 1, 2, 3]]),
        (0, (100, 100, 1, 1), [[0], [1, 2, 3]]),
        (900, (1, 30, 1, 1), [[1, 0, 2, 3]]),
    ],
)
def test_llamacpp_puts_runs_in_one_pass_as_far_as_they_fit(checkpoint, opened, held, lengths, expected):
    engine = opened(checkpoint, repeatable=False)
    groups = engine.passes([Run(slot, held, [1] * length) for slot, length in enumerate(lengths)])
    assert [[run.slot for run in group] for group in groups] == expected


@pytest.mark.parametrize(
    ("held", "lengths", "sizes"),
    [
        (8000, [4] * 16, [16]),  # Runs of one length have a list of keys each.
        (0, [8] * 16, [16]),
        (500, [100] + [1] * 3, [4]),
        (8000, [100] + [1] * 15, [1, 15]),
        (8000, [4, 1] * 8, [8, 8]),
    ],
)
def test_a_gpu_parts_runs_only_where_their_shared_keys_cost_more_than_a_pass(checkpoint, opened, held, lengths, sizes):
    engine = opened(checkpoint, slots=16, repeatable=False)
    runs = [Run(slot, held, [1] * length) for slot, length in enumerate(lengths)]
    assert len(engine.passes(runs)) == 1
    engine.costs = ON_GPU
    assert list(map(len, engine.passes(runs))) == sizes


@every_kind
def test_a_copy_that_is_cut_back_past_a_window_is_right(engine):
    tokens = tiny.tokens(30)
    prefill(engine, 0, 0, tokens)
    engine.copy(0, 1)
    kept = engine.truncate(1, 12)
    assert_logits_of(engine, tokens[:14], prefill(engine, 1, kept, tokens[kept:14]).copy())


@both
@pytest.mark.parametrize(
    "call",
    [
        *(lambda engine, token=token: prefill(engine, 1, 0, [1, token]) for token in (-1, tiny.VOCAB, 2**32 + 1, 1.0)),
        lambda engine: decode(engine, [(0, 3, 1), (1, 0, tiny.VOCAB)]),
        lambda engine: decode(engine, [(0, 3, 1), (0, 3, 1)]),
        lambda engine: decode(engine, [(0, 2, 1)]),
        lambda engine: decode(engine, []),
        lambda engine: prefill(engine, 0, 3, []),
        lambda engine: prefill(engine, 0, 3, [1] * 62),
        lambda engine: prefill(engine, engine.sequences, 0, [1, 2]),
        lambda engine: engine.evaluate([Run(0, 3, [1, 2], 3)]),
        lambda engine: engine.evaluate([Run(slot, 0, [1] * 60) for slot in (1, 2, 3)]),
        lambda engine: engine.truncate(-1, 0),
        lambda engine: engine.truncate(0, -1),
        lambda engine: engine.copy(0, 999),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(engine, call):
    prefill(engine, 0, 0, [5, 6, 7])
    with pytest.raises(GenerationError):
        call(engine)
    assert_logits_of(engine, [5, 6, 7, 8], decode(engine, [(0, 3, 8)]))


def test_a_run_is_at_most_one_chunk(checkpoint, opened):
    engine = opened(checkpoint, context=256)
    with pytest.raises(GenerationError, match="the number of tokens"):
        prefill(engine, 0, 0, [1] * (engine.chunk + 1))


@both
def test_every_slot_holds_a_whole_context_at_once(engine):
    for slot in range(engine.slots):
        prefill(engine, slot, 0, tiny.tokens(engine.context - 1, slot))
    assert np.isfinite(decode(engine, [(slot, engine.context - 1, 1) for slot in range(engine.slots)])).all()


@both
def test_a_closed_engine_refuses_calls(engine):
    engine.close()
    for call in (lambda: prefill(engine, 0, 0, [1, 2]), lambda: engine.truncate(0, 0), lambda: engine.copy(0, 1)):
        with pytest.raises(GenerationError, match="closed"):
            call()


@both
def test_the_text_side_describes_the_model(engine):
    tokenizer, info = engine.tokenizer, engine.info
    assert (len(tokenizer), tokenizer.end_tokens, tokenizer.bos) == (tiny.VOCAB, (0,), None)
    assert tokenizer.decode(tokenizer.encode("the rain, naïve 🦊")) == "the rain, naïve 🦊"
    assert tokenizer.encode(tiny.END, parse_special=True) == [0] != tokenizer.encode(tiny.END)
    assert (info.architecture, info.chat_template, info.parameters) == ("llama", tiny.TEMPLATE, 115_008)
    assert info.template_tokens["eos_token"] == tiny.END
