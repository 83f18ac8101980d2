"""Whether a converted file is still its checkpoint's model, by the logits of a short text."""

from __future__ import annotations

import math
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import transformers

from trimtab.local.engines.llamacpp.context import Context
from trimtab.local.engines.llamacpp.weights import Weights
from trimtab.local.engines.memory import free_memory, total_memory
from trimtab.local.engines.protocol import Run

PROSE = (
    "The harbour was quiet at dawn. The boats had come in before the storm, and the fishermen sat on the wall, "
    "mending their nets and talking about the weather. By noon the wind had dropped, so they went out again."
)
_MOST_DIVERGENCE = 0.05  # Mean KL, in nats. Rounding to Q8_0 or bfloat16 gives a few thousandths.


def logits_of_file(weights: Weights, tokens: list[int]) -> torch.Tensor:
    with closing(Context(weights, 1, len(tokens), len(tokens), threads=None)) as context:
        return torch.tensor(context.evaluate([Run(0, 0, tokens, outputs=len(tokens))])[0])


def logits_of_checkpoint(folder: Path, tokens: list[int], scratch: Path) -> torch.Tensor:
    """What does not fit in half of the free memory is read as each layer runs.

    Tensors that transformers rearranges as it loads them, as it does experts, are first written to `scratch`.
    """
    config = transformers.AutoConfig.from_pretrained(folder)
    only_with_pictures = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    auto: Any = transformers.AutoModelForImageTextToText if only_with_pictures else transformers.AutoModelForCausalLM
    room = (free_memory() or total_memory()) // 2
    network = auto.from_pretrained(
        folder, dtype="auto", device_map="auto", max_memory={"cpu": room}, offload_folder=scratch
    )
    logits: torch.Tensor = network(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
    return logits.float()


def fault_against(expected: torch.Tensor, logits: torch.Tensor) -> str | None:
    width = min(expected.shape[1], logits.shape[1])
    theirs, ours = (rows[:, :width].log_softmax(-1) for rows in (expected, logits))
    divergence = torch.where(theirs.isneginf(), 0, theirs.exp() * (theirs - ours)).sum(-1).mean()
    if divergence <= _MOST_DIVERGENCE:
        return None
    return f"its logits are not the checkpoint's, with a KL divergence of {divergence:.2f}"


def fault_alone(logits: torch.Tensor, tokens: list[int]) -> str | None:
    """With nothing to compare, only a gross fault shows: any trained model predicts prose better than chance."""
    loss = torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:]))
    return None if loss < math.log(logits.shape[1]) else "once converted, it predicts plain prose no better than chance"
