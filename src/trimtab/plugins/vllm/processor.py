"""`KnobsProcessor`, and all else that imports vLLM."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.engine import FinishReason
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from trimtab.errors import TrimtabError
from trimtab.plugins.vllm import admission
from trimtab.plugins.vllm.failures import reporting_failures, spare_token
from trimtab.plugins.vllm.model import HostedModel
from trimtab.plugins.vllm.router import SlotRouter
from trimtab.text.formats.derivation import reasoning_format
from trimtab.text.tokenizer import Tokenizer

_MODELS: dict[str, HostedModel] = {}  # By vLLM's instance, of which a process may make several.
_SPARE_TOKENS: set[int] = set()  # Theirs.

OutputProcessor.process_outputs = reporting_failures(OutputProcessor.process_outputs, _SPARE_TOKENS, FinishReason.ERROR)


class KnobsProcessor(LogitsProcessor):  # type: ignore[misc]
    """Draws the tokens of each request that has knobs in its `vllm_xargs`, and masks all others."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        engine_name = f"{vllm_config.instance_id}/{vllm_config.parallel_config.data_parallel_index}"
        self._router = SlotRouter(_model_of(vllm_config), req_states, engine_name)

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        if admission.is_addressed(sampling_params):
            try:
                admission.admit(sampling_params, _model_of(_callers_config()))
            except TrimtabError as error:
                raise ValueError(str(error)) from None

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        return self._router.add(req_idx, sampling_params)

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        self._router.apply(logits, ctx)
        return logits


def _callers_config() -> Any:
    """Only the front end can refuse a token id or a stage, and only its call stack leads to the model.

    vLLM 0.35 makes no processor in that process, sets no current config there, and gives `validate_params` none.
    """
    frame = inspect.currentframe()
    while frame:
        if config := getattr(frame.f_locals.get("self"), "vllm_config", None):
            return config
        frame = frame.f_back
    raise ValueError("Trimtab's plug-in cannot find the model's configuration in this version of vLLM")


def _model_of(config: Any) -> HostedModel:
    if config.instance_id not in _MODELS:
        model = _MODELS[config.instance_id] = _read_model(config)
        if model.spare_token is not None:
            _SPARE_TOKENS.add(model.spare_token)
    return _MODELS[config.instance_id]


def _read_model(config: Any) -> HostedModel:
    vocab_size = config.model_config.get_vocab_size()
    source = cached_tokenizer_from_config(config.model_config)
    end_token = getattr(source, "eos_token_id", None) or 0
    if not hasattr(source, "backend_tokenizer"):  # It has none, or one such as Mistral's own.
        unknown = getattr(source, "unk_token_id", None)
        return HostedModel(vocab_size, end_token, spare_token=None if unknown == end_token else unknown)
    tokenizer = Tokenizer.from_huggingface(source, vocab_size=vocab_size, end_tokens=[end_token])
    markers = _markers(config.reasoning_config, tokenizer, str(source.chat_template))
    return HostedModel(vocab_size, end_token, tokenizer, markers, spare_token(tokenizer, str(source.chat_template)))


def _markers(reasoning: Any, tokenizer: Tokenizer, chat_template: str) -> tuple[int, int] | None:
    """From vLLM's reasoning parser, or else as on Trimtab's own engines. Each must be a single token."""
    if reasoning and reasoning.enabled:
        tokens = [*reasoning.reasoning_start_token_ids, *reasoning.natural_reasoning_end_token_ids]
    elif known := reasoning_format(chat_template):
        tokens = [tokenizer.find(known.open.strip()), tokenizer.find(known.close.strip())]
    else:
        return None
    return (tokens[0], tokens[1]) if len(tokens) == 2 and None not in tokens else None
