"""Reading a reply as it streams: reasoning, answer and tool calls."""
