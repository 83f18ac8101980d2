"""Everyday prompts, for the real model."""

_TOPICS = (
    "tides", "the printing press", "binary search", "sourdough", "volcanoes", "inflation", "chess openings", "bees",
    "the Roman roads", "vaccines", "jazz", "git branches", "glaciers", "electric cars", "sleep", "prime numbers",
    "coral reefs", "the stock market", "black holes", "tea",
)  # fmt: skip
_FORMS = (
    "Explain {} to a child.",
    "Give three facts about {}.",
    "Write a short poem about {}.",
    "What do people get wrong about {}?",
    "Write an email to a colleague about {}.",
    "Write a quiz question about {}, and answer it.",
)


def prompts(run):
    """Six, none of which is in another of the first 20 runs."""
    return [form.format(_TOPICS[(run + 3 * place) % len(_TOPICS)]) for place, form in enumerate(_FORMS)]
