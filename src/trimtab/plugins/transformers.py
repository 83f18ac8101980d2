"""Trimtab's sampler inside your own `model.generate`."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import Any

import torch
from transformers import LogitsProcessor, LogitsProcessorList

from trimtab.constraints.grammar import compile_grammar
from trimtab.errors import KnobError, RequestError, TrimtabWarning
from trimtab.knobs import KNOBS, Knobs
from trimtab.local.engines.transformers.loading import tokenizer_of
from trimtab.sampling.batch import sample_batch
from trimtab.sampling.sampler import Sampler

# The knobs outside the sampler that `options` hands to generate. Any other is refused, with the best advice there is.
_TAKEN_OVER = ("max_output_tokens", "n", "stop_token_ids", "ignore_eos")
_NEEDS_LOOP = "needs Trimtab's own loop; use trimtab.load(model, engine='transformers')"
_ADVICE = {
    **dict.fromkeys(("logprobs", "logprobs_mode"), "cannot be reported by generate; pass it output_logits=True"),
    **dict.fromkeys(("include_stop", "skip_special_tokens"), "concerns text, and generate returns token ids"),
    "template_date": "concerns the prompt, which is rendered before generate",
    "stop": "cannot be cut from token ids; pass stop_strings to generate",
}
# What a model's generation config can do before a processor sees the logits, and the value that does nothing.
_CONFIG_STEPS = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale", "num_beams"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("sequence_bias", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), None),
}


class KnobsProcessor(LogitsProcessor):
    """Draws each row's token and masks all others, which leaves the warpers of `generate` nothing to change.

    Use one for each call: `model.generate(**inputs, **processor.options())`. A padded batch needs its
    `attention_mask`. Rows with the same prompt are the choices of one request, each with its own noise.
    """

    def __init__(self, knobs: Knobs, model: Any, tokenizer: Any, attention_mask: torch.Tensor | None = None) -> None:
        if not isinstance(knobs, Knobs):
            raise TypeError(f"knobs must be a Knobs, not {type(knobs).__name__}")
        refused = (name for name, knob in KNOBS.items() if knob.scope != "sampler" and name not in _TAKEN_OVER)
        faults = [knobs.fault(name, _ADVICE.get(name, _NEEDS_LOOP)) for name in refused if not knobs.is_off(name)]
        staged = (key for stage in knobs.stages for key in knobs.stage_keys(stage).values())
        faults += [knobs.fault(key, "generate has no stages; pass knobs.for_stage(...)") for key in staged]
        if faults:
            raise KnobError(faults)
        self.knobs = knobs
        self._tokenizer = tokenizer_of(model, tokenizer)
        knobs.check_ids(len(self._tokenizer))
        self._grammar = compile_grammar(knobs, self._tokenizer)
        for warning in self._grammar.warnings if self._grammar else ():
            warnings.warn(warning, TrimtabWarning, stacklevel=2)
        self._mask = attention_mask
        self._ends = [*(() if knobs.ignore_eos else self._tokenizer.end_tokens), *knobs.stop_token_ids]
        config = model.generation_config
        pads = (config.pad_token_id, tokenizer.pad_token_id, *self._tokenizer.end_tokens, 0)
        self._pad = next(pad for pad in pads if pad is not None)
        self._input_pad = tokenizer.pad_token_id
        self._config_steps = {
            name: off for name, off in _CONFIG_STEPS.items() if getattr(config, name, None) not in (None, off)
        }
        self._gave_options = False
        self._running: dict[int, Sampler] = {}
        self._expected: torch.Tensor | None = None  # The next call's `input_ids`.

    def options(self) -> dict[str, Any]:
        """Arguments for `generate`: this processor, the knobs that only the loop can honour, and no other sampling."""
        self._gave_options = True
        options = {
            **self._config_steps,
            **dict.fromkeys(("temperature", "top_k", "top_p")),
            "logits_processor": LogitsProcessorList([self]),
            "do_sample": self.knobs.n > 1,  # Only since generate refuses several greedy sequences.
            "num_return_sequences": self.knobs.n,
            "eos_token_id": self._ends or None,
            "pad_token_id": self._pad,
        }
        if self.knobs.max_output_tokens:
            options["max_new_tokens"] = self.knobs.max_output_tokens
        return options

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        ids = input_ids.cpu()
        if self._expected is None:
            self._begin(ids)
        else:
            self._follow(ids, self._expected)
        rows = list(self._running)
        drawn = sample_batch(list(self._running.values()), scores[rows])
        tokens = torch.full((len(ids), 1), self._pad)
        tokens[rows, 0] = torch.tensor(drawn, dtype=torch.long)
        self._expected = torch.cat([ids, tokens], dim=1)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens.to(scores.device), 0.0)

    def _begin(self, ids: torch.Tensor) -> None:
        if not self._gave_options:
            self._check_alone()
        choices: Counter[tuple[int, ...]] = Counter()
        for row, prompt in enumerate(self._prompts(ids)):
            self._running[row] = Sampler(
                self.knobs, prompt=prompt, tokenizer=self._tokenizer, choice=choices[prompt], grammar=self._grammar
            )
            choices[prompt] += 1

    def _check_alone(self) -> None:
        advice = "call generate(**inputs, **processor.options())"
        if names := [name for name in _TAKEN_OVER if not self.knobs.is_off(name)]:
            raise KnobError(self.knobs.fault(name, f"is up to generate; {advice}") for name in names)
        if self._config_steps:
            raise RequestError(f"the model's generation config would add {', '.join(self._config_steps)}; {advice}")

    def _prompts(self, ids: torch.Tensor) -> list[tuple[int, ...]]:
        """Without padding, which the penalties must not see."""
        if self._mask is None:
            padded = {self._input_pad in (*row[:1], *row[-1:]) for row in ids.tolist()}
            if len(padded) > 1:
                raise RequestError("the batch is padded, so KnobsProcessor needs its attention_mask")
            return [tuple(row) for row in ids.tolist()]
        mask = self._mask.cpu().bool()
        if mask.ndim != 2 or mask.shape[1] != ids.shape[1] or len(ids) % len(mask):
            raise RequestError(f"attention_mask has the shape {tuple(mask.shape)}, and input_ids {tuple(ids.shape)}")
        if not mask[:, -1].all():
            raise RequestError("the batch is padded on the right; set the tokenizer's padding_side to 'left'")
        mask = mask.repeat_interleave(len(ids) // len(mask), dim=0)
        return [tuple(row[real].tolist()) for row, real in zip(ids, mask, strict=True)]

    def _follow(self, ids: torch.Tensor, expected: torch.Tensor) -> None:
        """Drop the rows that have ended, by an end token or by a criterion of the caller's, after which come pads."""
        if ids.shape != expected.shape or not torch.equal(ids[:, :-1], expected[:, :-1]):
            raise RequestError("a KnobsProcessor serves one call of generate, without beam search or an assistant")
        for row, (given, drawn) in enumerate(zip(ids[:, -1].tolist(), expected[:, -1].tolist(), strict=True)):
            if given != drawn or given in self._ends:
                self._running.pop(row, None)
