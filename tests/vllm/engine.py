"""A stand-in for vLLM's model runner, which drafts, chunks and preempts at random. Its logits are scripted."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import torch

from trimtab import Tokenizer
from trimtab.plugins.vllm import admission
from trimtab.plugins.vllm.model import HostedModel
from trimtab.plugins.vllm.router import SlotRouter

PIECES = [b"<end>", b"<think>", b"</think>", b"\n", *(bytes([letter]) for letter in b"abcdefghijkl")]
END, OPEN, CLOSE = range(3)
TOKENIZER = Tokenizer(PIECES, lambda text, _: [PIECES.index(char.encode()) for char in text], end_tokens=[END])
PLAIN = HostedModel(len(PIECES), END, TOKENIZER)
THINKING = HostedModel(len(PIECES), END, TOKENIZER, (OPEN, CLOSE))


def logits_after(tokens):
    logits = np.random.default_rng(tokens).normal(0, 1.5, len(PIECES)).astype(np.float32)
    logits[END] = -np.inf
    return logits


def params_with(knobs=None, **fields):
    """As vLLM's `SamplingParams`."""
    defaults = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "seed": None, "n": 1}
    defaults |= {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
    defaults |= {"logit_bias": None, "allowed_token_ids": None, "routed_experts_prompt_start": 0}
    defaults |= {"stop_token_ids": [], "__post_init__": object}
    return SimpleNamespace(**defaults | {"extra_args": None if knobs is None else {"trimtab": knobs}} | fields)


@dataclass
class Request:
    params: SimpleNamespace
    prompt: list
    likely: list = field(default_factory=list)  # What the drafts mostly guess.
    output: list = field(default_factory=list)
    evaluated: int = 0

    @property
    def tokens(self):
        return self.prompt + self.output


class Engine:
    def __init__(self, model, device="cpu", name="engine", slots=3):
        self.model = model
        self.states = SimpleNamespace(
            device=torch.device(device),
            max_num_reqs=slots,
            all_token_ids=SimpleNamespace(gpu=torch.zeros((slots, 700), dtype=torch.int32, device=device)),
            prompt_len=SimpleNamespace(np=np.zeros(slots, np.int32)),
            prefill_len=SimpleNamespace(np=np.zeros(slots, np.int32)),
        )
        self.plugin = SlotRouter(model, self.states, name)
        self.running = {}
        self.rng = np.random.default_rng(0)
        self.preemptions = self.accepted_drafts = 0

    def generate(self, requests, length):
        for request in requests:
            if admission.is_addressed(request.params):
                admission.admit(request.params, self.model)
        waiting = list(requests)
        while waiting or self.running:
            free = [slot for slot in range(self.states.max_num_reqs) if slot not in self.running]
            for slot in self.rng.permutation(free).tolist()[: len(waiting)]:
                self.add(slot, waiting.pop(0))
            self.step()
            for slot, request in list(self.running.items()):
                if len(request.output) >= length:
                    del self.running[slot]
                elif request.output and self.rng.random() < 0.15:
                    waiting.append(self.running.pop(slot))
                    self.preemptions += 1
        return [request.output[:length] for request in requests]

    def add(self, slot, request):
        self.running[slot] = request
        request.evaluated = 0
        self.states.prompt_len.np[slot] = len(request.prompt)
        self.states.prefill_len.np[slot] = len(request.tokens)
        self.commit(slot)
        self.plugin.add(slot, request.params)

    def commit(self, slot):
        history, tokens = self.states.all_token_ids.gpu[slot], self.running[slot].tokens
        history.fill_(CLOSE)  # What lies past the end must not be read.
        history[: len(tokens)] = torch.tensor(tokens)

    def step(self):
        order = self.rng.permutation(list(self.running)).tolist()
        rows = [(slot, count, text) for slot in order for count, text in enumerate(self.texts(self.running[slot]))]
        given = np.array([logits_after(text) for _, _, text in rows])
        logits = self.tensor(given, torch.float32)
        ctx = SimpleNamespace(
            idx_mapping_np=np.array(order),
            seq_lens_upper_bound_np=np.array([max(len(row[2]) for row in rows if row[0] == slot) for slot in order]),
            expanded_idx_mapping=self.tensor([slot for slot, _, _ in rows], torch.int64),
            expanded_local_pos=self.tensor([count for _, count, _ in rows], torch.int32),
            pos=self.tensor([len(text) - 1 for _, _, text in rows], torch.int64),
            input_ids=self.tensor([text[-1] for _, _, text in rows], torch.int32),
        )
        self.plugin.apply(logits, ctx)
        for (slot, count, text), before, after in zip(rows, given, logits.cpu().numpy(), strict=True):
            request = self.running[slot]
            if request.params.extra_args is None:
                assert np.array_equal(before, after)
            if text == request.tokens:
                assert request.params.extra_args is None or np.isfinite(after).sum() == 1
                request.output.append(int(after.argmax()))
                self.accepted_drafts += count > 0
                self.commit(slot)

    def texts(self, request):
        """The tokens before each of the request's rows."""
        if request.evaluated < len(request.tokens) - 4:
            request.evaluated += 4
            return [request.tokens[: request.evaluated]]
        request.evaluated = 10**6
        guesses = request.likely[len(request.output) :][: self.rng.integers(4)] if request.output else []
        drafts = [guess if self.rng.random() < 0.7 else CLOSE for guess in guesses]
        return [request.tokens + drafts[:count] for count in range(len(drafts) + 1)]

    def tensor(self, values, dtype):
        return torch.tensor(values, dtype=dtype, device=self.states.device)
