"""From logits to a token. Importing `sampler` loads the kernels, and compiles them the first time."""
