"""The sampler's definitions, in plain float64 NumPy. Slow on purpose: the compiled path is tested against it.

A step maps logits to logits, and -inf marks a token that is gone. Constraints, users' steps and knobs that
need a tokenizer are outside it; DRY's breakers are given as token ids.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trimtab.errors import BadLogitsError, SamplingError
from trimtab.knobs import Knobs
from trimtab.knobs.knobs import fresh_seed
from trimtab.sampling import noise

Logits = NDArray[np.float64]


def softmax(logits: Logits) -> Logits:
    weights: Logits = np.exp(logits - logits.max())
    return weights / np.sum(weights)


def entropy(logits: Logits) -> float:
    p = softmax(logits)
    return float(-np.sum(p[p > 0] * np.log(p[p > 0])))


def ranked(logits: Logits, by: Logits | None = None) -> NDArray[np.intp]:
    """The surviving tokens, highest first, and the lower id first on a tie."""
    alive = np.flatnonzero(logits > -np.inf)
    return alive[np.argsort(-(logits if by is None else by)[alive], kind="stable")]


def only(logits: Logits, tokens: ArrayLike) -> Logits:
    return np.where(np.isin(np.arange(len(logits)), tokens), logits, -np.inf)


def reaching(logits: Logits, order: NDArray[np.intp], share: float) -> int:
    """The length of the shortest prefix of `order` that holds `share` of the probability."""
    weights = np.exp(logits[order] - logits.max())
    return int(np.sum(np.cumsum(weights) < share * np.sum(weights))) + 1


class ReferenceSampler:
    def __init__(
        self, knobs: Knobs, vocab_size: int, prompt: Iterable[int] = (), end_tokens: Iterable[int] = (), choice: int = 0
    ) -> None:
        self.knobs = knobs
        self.vocab_size = vocab_size
        self.prompt = list(prompt)
        self.end_tokens = list(end_tokens)
        self.output: list[int] = []
        self.key = noise.stream_key(fresh_seed() if knobs.seed is None else knobs.seed, choice, knobs.stage)
        self.mu = 2 * knobs.mirostat_tau
        self.average = knobs.adaptive_target
        self._learned_from: dict[str, Logits] = {}

    def sample(self, logits: ArrayLike) -> int:
        final = self.filtered(logits)
        token = int(np.argmin(np.log(noise.exponentials(self.key, len(self.output), np.arange(len(final)))) - final))
        k = self.knobs
        seen = self._learned_from
        if "mirostat" in seen:
            self.mu -= k.mirostat_eta * (-math.log2(max(seen["mirostat"][token], 1e-38)) - k.mirostat_tau)
        if "adaptive_p" in seen:
            self.average = k.adaptive_decay * self.average + (1 - k.adaptive_decay) * seen["adaptive_p"][token]
        self.output.append(token)
        return token

    def probabilities(self, logits: ArrayLike) -> Logits:
        return softmax(self.filtered(logits))

    def filtered(self, given: ArrayLike) -> Logits:
        logits = np.array(given, np.float64)
        if not np.all(logits < np.inf):
            raise BadLogitsError("the logits hold NaN or +infinity")
        logits = self.masked(logits)
        if logits.max() == -np.inf:
            raise SamplingError("every token is masked")
        with np.errstate(over="ignore", divide="ignore"):
            for name in self.knobs.steps:
                step: Callable[[Logits], Logits] = getattr(self, name)
                logits = step(logits.copy())
        logits = logits if self.knobs.temperature else only(logits, ranked(logits)[:1])
        return logits - float(logits.max())

    def seen(self, with_prompt: bool, window: int = 0) -> list[int]:
        tokens = self.prompt + self.output if with_prompt else self.output
        return tokens[-window:] if window else tokens

    def unprotected(self, tokens: Iterable[int]) -> list[int]:
        return [token for token in tokens if token not in self.knobs.protected_tokens]

    def best(self, logits: Logits, count: ArrayLike, order: NDArray[np.intp] | None = None) -> Logits:
        """Keep the first `count` tokens, or as many as a mask has true, and never fewer than `min_keep` or one."""
        kept = max(int(np.sum(count)), self.knobs.min_keep, 1)
        return only(logits, (ranked(logits) if order is None else order)[:kept])

    def masked(self, logits: Logits) -> Logits:
        k = self.knobs
        if k.allowed_tokens is not None:
            logits = only(logits, k.allowed_tokens)
        logits[list(k.banned_tokens)] = -np.inf
        if len(self.output) < k.min_output_tokens:
            logits[[*(() if k.ignore_eos else self.end_tokens), *k.stop_token_ids]] = -np.inf
        if n := k.no_repeat_ngram_size:
            tokens = self.seen(k.penalize_prompt)
            for end in range(n - 1, len(tokens)):
                if tokens[end - n + 1 : end] == tokens[len(tokens) - n + 1 :]:
                    logits[tokens[end]] = -np.inf
        return logits

    def bias(self, logits: Logits) -> Logits:
        for token in self.unprotected(self.knobs.logit_bias):
            logits[token] += self.knobs.logit_bias[token]
        return logits

    def repetition(self, logits: Logits) -> Logits:
        k = self.knobs
        for token in self.unprotected(set(self.seen(k.penalize_prompt, k.penalty_window))):
            logit = logits[token]
            logits[token] = logit / k.repetition_penalty if logit > 0 else logit * k.repetition_penalty
        return logits

    def frequency(self, logits: Logits) -> Logits:
        k = self.knobs
        for token, count in Counter(self.unprotected(self.seen(k.count_prompt, k.penalty_window))).items():
            logits[token] -= count * k.frequency_penalty + k.presence_penalty
        return logits

    def dry(self, logits: Logits) -> Logits:
        k = self.knobs
        everything = self.prompt + self.output
        breakers = [list(run) for run in k.dry_sequence_breakers if not isinstance(run, str)]
        ends = [end for end in range(len(everything) + 1) if any(everything[:end][-len(b) :] == b for b in breakers)]
        limit = len(everything) - max(ends, default=0)
        tokens = self.seen(k.penalize_prompt, k.dry_penalty_last_n)
        longest = Counter[int]()
        for index, token in enumerate(tokens):
            run = 0  # How many of the last tokens also came just before this one.
            while run < min(index, limit) and tokens[index - 1 - run] == tokens[-1 - run]:
                run += 1
            longest[token] = max(longest[token], run)
        for token in self.unprotected(longest):
            if (excess := longest[token] - k.dry_allowed_length) >= 0 and [token] not in breakers:
                logits[token] -= min(k.dry_multiplier * np.float64(k.dry_base) ** excess, 1e38)
        return logits

    def temperature(self, logits: Logits) -> Logits:
        return logits / self.divisor(logits)

    def divisor(self, logits: Logits) -> float:
        k = self.knobs
        count = len(ranked(logits))
        value = k.temperature
        if k.dynatemp_range and count > 1:
            low = max(0, value - k.dynatemp_range)
            high = value + k.dynatemp_range
            value = low + (high - low) * (entropy(logits) / math.log(count)) ** k.dynatemp_exponent
        return max(value, 1e-250)

    def smoothing(self, logits: Logits) -> Logits:
        s = self.knobs.smoothing_factor
        q = self.knobs.smoothing_curve
        alive = logits > -np.inf
        d = np.maximum(logits[alive] - logits.max(), -1e90)
        logits[alive] = logits.max() - s * (3 - q) / 2 * d**2 + s * (q - 1) / 2 * d**3
        return logits

    def top_n_sigma(self, logits: Logits) -> Logits:
        return self.best(logits, logits >= logits.max() - self.knobs.top_n_sigma * np.std(logits[logits > -np.inf]))

    def top_k(self, logits: Logits) -> Logits:
        return only(logits, ranked(logits)[: self.knobs.top_k])

    def tail_free(self, logits: Logits) -> Logits:
        curvature = np.abs(np.diff(np.exp(logits[ranked(logits)] - logits.max()), n=2))
        if not np.any(curvature):
            return logits
        return self.best(logits, np.sum(np.cumsum(curvature) <= self.knobs.tail_free_z * np.sum(curvature)) + 1)

    def top_p(self, logits: Logits) -> Logits:
        return self.best(logits, reaching(logits, ranked(logits), self.knobs.top_p))

    def min_p(self, logits: Logits) -> Logits:
        p = softmax(logits)
        return self.best(logits, p >= self.knobs.min_p * p.max())

    def typical(self, logits: Logits) -> Logits:
        surprise = logits.max() - logits + np.log(np.sum(np.exp(logits - logits.max())))
        order = ranked(logits, by=-np.abs(surprise - entropy(logits)))
        return self.best(logits, reaching(logits, order, self.knobs.typical_p), order)

    def top_a(self, logits: Logits) -> Logits:
        p = softmax(logits)
        return self.best(logits, p >= self.knobs.top_a * p.max() ** 2)

    def epsilon(self, logits: Logits) -> Logits:
        return self.best(logits, softmax(logits) >= self.knobs.epsilon_cutoff)

    def eta(self, logits: Logits) -> Logits:
        eta = self.knobs.eta_cutoff
        return self.best(logits, softmax(logits) >= min(eta, math.sqrt(eta) * math.exp(-entropy(logits))))

    def xtc(self, logits: Logits) -> Logits:
        k = self.knobs
        order = ranked(logits)
        removed = max(int(np.sum(softmax(logits)[order] >= k.xtc_threshold)) - 1, 0)
        if noise.coin(self.key, len(self.output)) < k.xtc_probability and len(order) - removed >= k.min_keep:
            return only(logits, order[removed:])
        return logits

    def mirostat(self, logits: Logits) -> Logits:
        if self.knobs.mirostat == 1:
            top = logits[ranked(logits)[:100]]
            t = np.log(np.arange(2, len(top) + 1) / np.arange(1, len(top)))
            with np.errstate(invalid="ignore"):
                s = np.sum(t * -np.diff(top)) / np.sum(t * t)
                k = ((s - 1) * np.exp2(self.mu) / (1 - np.float64(self.vocab_size) ** (1 - s))) ** (1 / s)
            logits = self.best(logits, min(k, self.vocab_size) if k >= 1 else 1)
        else:
            logits = self.best(logits, -np.log2(softmax(logits)) <= self.mu)
        self._learned_from["mirostat"] = softmax(logits)
        return logits

    def adaptive_p(self, logits: Logits) -> Logits:
        p = self._learned_from["adaptive_p"] = softmax(logits)
        u = np.abs(p - np.clip(2 * self.knobs.adaptive_target - self.average, 0, 1)) / 0.3
        return np.where(logits > -np.inf, 5 - 10 * u**2 / (1 + u), -np.inf)
