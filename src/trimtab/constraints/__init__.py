"""Schemas, regexes and grammars: rewriting them, and compiling them for a vocabulary."""
