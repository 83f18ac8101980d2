"""Other libraries' defaults, as explicit knobs. Users store these names, so their meaning is fixed."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "llamacpp": {
        "temperature": 0.8,
        "top_k": 40,
        "top_p": 0.95,
        "min_p": 0.05,
        "penalty_window": 64,
        "dry_penalty_last_n": 64,
        "count_prompt": True,
        "order": [
            "bias",
            "repetition",
            "frequency",
            "dry",
            "top_n_sigma",
            "top_k",
            "typical",
            "top_p",
            "min_p",
            "xtc",
            "temperature",
        ],
    },
    "llamasharp": {
        "temperature": 0.75,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.1,
        "presence_penalty": 0.1,
        "penalize_newline": False,
        "top_k": 0,
        "tail_free_z": 1.0,
        "typical_p": 1.0,
        "top_p": 1.0,
        "min_p": 0.0,
        "order": ["bias", "repetition", "frequency", "top_k", "tail_free", "typical", "top_p", "min_p", "temperature"],
    },
}
