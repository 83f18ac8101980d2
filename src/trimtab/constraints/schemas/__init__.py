"""Enforcing a JSON Schema.

`reading` brings any draft into one form. `rewriting` turns that into a schema that llguidance can compile, and notes
the keywords that it had to leave out. `watching` checks those as each value closes. `enforcing` is the way in.
"""
