"""The two stages of a model that reasons."""

REASONING = "reasoning"
ANSWER = "answer"
