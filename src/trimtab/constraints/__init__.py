"""Schemas, regexes and grammars: rewriting them, and compiling them for a vocabulary."""

COMPILE_SECONDS = 2  # Of processor time.
