"""Whether an endpoint serves the reference: it continues the prompts, and the reference scores each token.

These requests have neither the user's knobs nor schemas nor tools, since servers give those many meanings.
"""

from __future__ import annotations

import asyncio
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimtab.apis.reply import IMPOSSIBLE
from trimtab.cli.audit.drift import ROUNDING, SUSPECT, DriftEvidence
from trimtab.cli.audit.findings import DRIFT, AuditRow
from trimtab.cli.audit.scoring import Scorer
from trimtab.cli.batch.asking import Asker, PinnedDate
from trimtab.cli.batch.lines import CHAT, Line
from trimtab.cli.batch.output import Held
from trimtab.cli.batch.samples import Sample, samples_in
from trimtab.cli.batch.tasks import Batch, BatchTask
from trimtab.cli.endpoints import Endpoint
from trimtab.core.events import Token
from trimtab.errors import RequestError
from trimtab.knobs import KNOBS, Knobs
from trimtab.knobs.names import ANSWER, REASONING
from trimtab.local.plan import Plan
from trimtab.sampling import noise

_ROUND_TOKENS = 300
_ROUND_REPLIES = 6
_MOST_ROUNDS = 10
_LETTERS = 8  # In the test of the noise.
_PROMPT_FIELDS = (
    *("model", "messages", "prompt", "suffix", "template_date"),
    *("chat_template_kwargs", "reasoning_effort", "continue_final_message", "add_generation_prompt"),
)
_OTHER_VOCABULARY = "its tokens are from another vocabulary"
# Temperature 1 and no other step, whatever the server's own defaults are.
_PLAIN = Knobs(
    **{
        name: knob.default
        for name, knob in KNOBS.items()
        if knob.scope == "sampler" and type(knob.default) in (int, float)
    }
)


class _Check(Batch):
    @property
    def unasked(self) -> dict[str, Any]:
        return {"logprobs": 2}


class _UnreadableError(Exception):
    """A reply cannot be laid beside the reference's logits."""


class IdentityCheck:
    def __init__(self, endpoint: Endpoint, batch: Batch, reference: Scorer) -> None:
        self.shares_noise = False
        self._asker = Asker(endpoint, PinnedDate())
        self._batch = batch
        self._reference = reference
        self._evidence = DriftEvidence()
        self._unreadable = Counter[str]()  # Replies, by the cause.
        self._tokens = 0  # That the endpoint has written.
        self._contexts: set[int] = set()  # Their hashes. One that comes again has the same error, which counts once.

    async def run(self, name: str) -> AuditRow:
        """Round by round, until the verdict is sure."""
        self.shares_noise = await self._draws_our_noise()
        for tasks in islice(self._rounds(), _MOST_ROUNDS):
            entries = await asyncio.gather(*map(self._asker.entry_for, tasks))
            for held in zip(tasks, entries, strict=True):
                try:
                    self._weigh(held)
                except (_UnreadableError, RequestError) as error:
                    self._unreadable[str(error)] += 1
            if self._unreadable[_OTHER_VOCABULARY] > len(tasks) / 2:
                return AuditRow(name, "differs", _OTHER_VOCABULARY, self._tokens)
            if self._evidence.verdict != "unknown" or not self._evidence.tokens:
                break
        return self._row(name)

    def _row(self, name: str) -> AuditRow:
        evidence = self._evidence
        if not evidence.tokens:
            causes = [cause for cause, _ in self._unreadable.most_common(1)] or ["its replies are too short"]
            return AuditRow(name, "unknown", causes[0], self._tokens)
        reasons = {
            "same": f"no more than rounding or 8-bit weights explain ({ROUNDING})",
            "differs": f"more than rounding or 8-bit weights explain ({ROUNDING})",
            "unknown": f"which is not surely below {ROUNDING} or above {SUSPECT}; more prompts may tell",
        }
        reason = f"its logits drift by {DRIFT.shown(evidence.drift)}, {reasons[evidence.verdict]}"
        return AuditRow(name, evidence.verdict, reason, self._tokens, {DRIFT: evidence.drift})

    async def _draws_our_noise(self) -> bool:
        """At such a temperature the noise alone picks each letter, whatever the weights are."""
        tokenizer = self._reference.tokenizer
        letters = np.array([token for token in map(tokenizer.find, string.ascii_lowercase) if token is not None])
        first = next(iter(self._batch.lines))
        body = {"messages": [{"role": "user", "content": "Hi"}]} if first.path == CHAT else {"prompt": "Hi"}
        body |= {"model": first.body["model"]} if "model" in first.body else {}
        knobs = {"temperature": 1e6, "top_p": 1, "min_p": 0, "allowed_token_ids": letters.tolist()}
        line = replace(first, body=body | knobs | {"seed": 0, "max_tokens": _LETTERS})
        task = BatchTask(Batch(self._batch.lines, model=self._batch.models[0]), line, 0, {})
        written = [sample.reasoning + sample.text for sample in samples_in(task, await self._asker.entry_for(task))]

        def drawn(stage: str) -> str:
            key = noise.stream_key(0, 0, stage)
            return tokenizer.decode(letters[noise.exponentials(key, at, letters).argmin()] for at in range(_LETTERS))

        return any(drawn(stage) in written for stage in ("", REASONING, ANSWER))

    def _rounds(self) -> Iterator[list[BatchTask]]:
        """A greedy reply would only repeat, so each prompt is then used once."""
        lines = (line for _ in (count() if self.shares_noise else [0]) for line in self._batch.lines)
        numbered = (_bare(line, index) for index, line in enumerate(lines))
        while chosen := list(islice(numbered, _ROUND_REPLIES)):
            knobs = _PLAIN if self.shares_noise else Knobs(temperature=0)
            knobs = knobs.replace(max_output_tokens=_ROUND_TOKENS // len(chosen), seed=self._batch.knobs.seed)
            check = _Check(self._batch.lines, knobs, model=self._batch.models[0])
            yield [BatchTask(check, line, line.index, {}) for line in chosen]

    def _weigh(self, held: Held) -> None:
        task, entry = held
        if entry["error"]:
            raise _UnreadableError(entry["error"]["message"])
        sample = samples_in(task, entry)[0]
        usage = entry["response"]["body"].get("usage") or {}
        written = usage.get("completion_tokens") or 0
        self._tokens += written
        ids, listed = self._tokens_of(sample, written, is_chat=task.line.path == CHAT)
        plan = self._reference.plan(held)
        if plan.tiles:
            raise _UnreadableError("its prompts have pictures, which are not scored")
        if (counted := usage.get("prompt_tokens")) != len(plan.prompt):
            counts = f"{counted} tokens there, and {len(plan.prompt)} here"
            raise _UnreadableError(f"a prompt is {counts}, so the chat templates may differ; try --system or --raw")
        ids = ids[: self._reference.context - len(plan.prompt)]
        context = hash(tuple(plan.prompt))
        for index, (chosen, row) in enumerate(zip(ids, self._reference.rows(plan.prompt, ids[:-1]), strict=False)):
            if context not in self._contexts:
                self._contexts.add(context)
                if listed and (error := self._gap_error(listed[index].top, row)) is not None:
                    self._evidence.see_gap(error)
                elif (scores := self._scores(row, plan, ids[:index])) is not None:
                    self._evidence.see_choice(scores, chosen)
            context = hash((context, chosen))

    def _scores(self, row: NDArray[np.float32], plan: Plan, written: Sequence[int]) -> NDArray[np.float64] | None:
        """An honest endpoint's next token has the highest. None where it might rightly choose another."""
        if not written:  # A server may have stripped the space before it.
            return None
        if not self.shares_noise:  # A server's own penalty may turn it from any token that it has seen.
            return None if row.argmax() in (*plan.prompt, *written) else row.astype(np.float64)
        if plan.reasoning:  # Each stage has other noise.
            return None
        key = noise.stream_key(plan.seed, 0, plan.knobs.stage)
        return row.astype(np.float64) - np.log(noise.exponentials(key, len(written), np.arange(len(row))))

    def _tokens_of(self, sample: Sample, written: int, *, is_chat: bool) -> tuple[list[int], Sequence[Token]]:
        """Their ids, and their logprobs if those are listed. The count vouches that none is missing or split."""
        reference = self._reference
        counts = (written,) if sample.is_cut_off else (written, written - 1)  # An end token may be counted.
        listed = list(sample.tokens)
        if listed and (not listed[-1].bytes or reference.id_of(listed[-1]) in reference.tokenizer.end_tokens):
            listed.pop()
        spelt = b"".join(token.bytes for token in listed).decode(errors="replace")
        if listed and len(listed) in counts and (sample.text or sample.reasoning).strip() in spelt:
            if ids := reference.listed_ids(listed):
                return ids, listed
            if "\ufffd" not in spelt:  # Some servers spell a part of a character so.
                raise _UnreadableError(_OTHER_VOCABULARY)
        ids = reference.encoded(sample, is_chat=is_chat)
        if sample.reasoning or len(ids) not in counts:
            raise _UnreadableError("it lists no tokens, and its texts do not come to the number that it counts")
        return ids, ()

    def _gap_error(self, top: Sequence[Token], row: NDArray[np.float32]) -> float | None:
        """Between its two likeliest tokens. A gap, unlike a logprob, is the same after any truncation."""
        pair = sorted(top, key=lambda token: -(token.logprob or 0))[:2]
        ids = self._reference.listed_ids(pair)
        logprobs = [token.logprob or 0 for token in pair]
        if not ids or len(set(ids)) < 2 or not logprobs[0] > logprobs[1] > IMPOSSIBLE:
            return None
        return logprobs[0] - logprobs[1] - float(row[ids[0]] - row[ids[1]])


def _bare(line: Line, index: int) -> Line:
    """Its index gives it a seed of its own."""
    return replace(line, index=index, body={key: line.body[key] for key in _PROMPT_FIELDS if key in line.body})
