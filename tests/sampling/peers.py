"""The same knobs as a chain of llama.cpp's samplers, and as a list of transformers' processors."""

import ctypes
import weakref

import numpy as np

from trimtab.local.engines.llamacpp.library import llama

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_EVERYTHING = 2**16  # As a window. llama.cpp allocates it.


def _llamacpp_step(name, k, size, seed, vocab):
    texts = [text.encode() for text in k.dry_sequence_breakers]
    breakers = (ctypes.c_char_p * len(texts))(*texts), len(texts)
    biases = [llama.llama_logit_bias(token, bias) for token, bias in k.logit_bias.items()]
    window, dry_window = k.penalty_window or _EVERYTHING, k.dry_penalty_last_n or _EVERYTHING
    kind, *arguments = {
        "bias": ("logit_bias", size, len(biases), (llama.llama_logit_bias * len(biases))(*biases)),
        "penalties": ("penalties", size, window, k.repetition_penalty, k.frequency_penalty, k.presence_penalty),
        "dry": ("dry", vocab, k.dry_multiplier, k.dry_base, k.dry_allowed_length, dry_window, *breakers),
        "temperature": ("temp_ext", k.temperature, k.dynatemp_range, k.dynatemp_exponent),
        "top_n_sigma": ("top_n_sigma", k.top_n_sigma),
        "top_k": ("top_k", k.top_k),
        "top_p": ("top_p", k.top_p, k.min_keep),
        "min_p": ("min_p", k.min_p, k.min_keep),
        "typical": ("typical", k.typical_p, k.min_keep),
        "xtc": ("xtc", k.xtc_probability, k.xtc_threshold, k.min_keep, seed),
        "mirostat1": ("mirostat", size, seed, k.mirostat_tau, k.mirostat_eta, 100),
        "mirostat2": ("mirostat_v2", seed, k.mirostat_tau, k.mirostat_eta),
        "adaptive_p": ("adaptive_p", k.adaptive_target, k.adaptive_decay, seed),
        "infill": ("infill", vocab),
        "greedy": ("greedy",),
        "dist": ("dist", seed),
    }[name]
    return getattr(llama, f"llama_sampler_init_{kind}")(*arguments)


class LlamaChain:
    """It counts the prompt in every penalty, and needs llama.cpp's `vocab` for DRY's breakers and for infill."""

    def __init__(self, knobs, size, prompt=(), seed=0, vocab=None):
        renamed = {"repetition": "penalties", "frequency": "penalties", "mirostat": f"mirostat{knobs.mirostat}"}
        names = list(dict.fromkeys(renamed.get(name, name) for name in knobs.steps))
        if not {"mirostat", "adaptive_p"} & set(knobs.steps):  # Those two draw for themselves.
            names.append("dist" if knobs.temperature else "greedy")
        self._chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        weakref.finalize(self, llama.llama_sampler_free, self._chain)
        for name in names:
            llama.llama_sampler_chain_add(self._chain, _llamacpp_step(name, knobs, size, seed, vocab))
        for token in prompt:
            llama.llama_sampler_accept(self._chain, token)
        self._ids, self._candidates = np.arange(size, dtype=np.int32), np.zeros(size, _CANDIDATE)

    def fill(self, row):
        self._candidates["id"], self._candidates["logit"] = self._ids, row
        data = self._candidates.ctypes.data_as(llama.llama_token_data_p)
        self._array = llama.llama_token_data_array(data=data, size=len(row), selected=-1, sorted=False)

    def sample(self):
        """Draw from the row last given to `fill`, and record the token."""
        llama.llama_sampler_apply(self._chain, ctypes.byref(self._array))
        token = self._array.data[self._array.selected].id
        llama.llama_sampler_accept(self._chain, token)
        return token

    def logits(self):
        """What the last token was drawn from."""
        skipped = (ctypes.addressof(self._array.data.contents) - self._candidates.ctypes.data) // _CANDIDATE.itemsize
        left, logits = self._candidates[skipped:][: self._array.size], np.full(len(self._ids), -np.inf)
        logits[left["id"]] = left["logit"]
        return logits


def transformers_processors(knobs, prompt_length=0, end_token=0):
    """They come in transformers' own order, which is the default one."""
    import transformers as hf

    k, keep = knobs, {"min_tokens_to_keep": knobs.min_keep}
    makers = {
        "logit_bias": lambda biases: hf.SequenceBiasLogitsProcessor([[[t], b] for t, b in biases.items()]),
        "repetition_penalty": hf.RepetitionPenaltyLogitsProcessor,
        "no_repeat_ngram_size": hf.NoRepeatNGramLogitsProcessor,
        "min_output_tokens": lambda least: hf.MinNewTokensLengthLogitsProcessor(prompt_length, least, end_token),
        "allowed_tokens": lambda tokens: hf.PrefixConstrainedLogitsProcessor(lambda *_: list(tokens), 1),
        "banned_tokens": hf.SuppressTokensLogitsProcessor,
        "temperature": hf.TemperatureLogitsWarper,
        "top_k": hf.TopKLogitsWarper,
        "top_p": lambda value: hf.TopPLogitsWarper(value, **keep),
        "min_p": lambda value: hf.MinPLogitsWarper(value, **keep),
        "typical_p": lambda value: hf.TypicalLogitsWarper(value, **keep),
        "epsilon_cutoff": lambda value: hf.EpsilonLogitsWarper(value, **keep),
        "eta_cutoff": lambda value: hf.EtaLogitsWarper(value, **keep),
    }
    values = {name: getattr(k, name) for name in makers if not k.is_off(name)}
    return hf.LogitsProcessorList(makers[name](value) for name, value in values.items() if value)
