"""Enforcing a JSON Schema.

`reading` brings any draft into one form. `rewriting` turns that into a schema that llguidance can compile, by the
functions in `keywords` and `unions`. `watching` checks the rest as each value closes. `enforcing` is the way in.
"""
