"""What every API and backend shares: requests, messages, events, and the way from generated text to events."""
