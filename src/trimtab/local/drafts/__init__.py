"""Drafts: guess the next tokens, evaluate them in one pass, and keep each guess that equals the usual draw.

A draw depends only on its logits, its history and the seed. So where logits are batch-invariant, no draft can change
the text, and the choice of drafts is free to follow the clock. Elsewhere a request that names its seed gets none.
"""
