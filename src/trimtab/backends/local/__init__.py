"""From a request to its events: planning, scheduling, and writing each choice out."""
