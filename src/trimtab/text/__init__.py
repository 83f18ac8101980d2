"""From text to tokens and back: tokenizers, templates, stops and tool calls."""
