"""Fill-in-the-middle: templates as data, and the prompts built from them."""
