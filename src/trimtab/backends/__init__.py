"""What answers a request: a model in this process, or another server."""
