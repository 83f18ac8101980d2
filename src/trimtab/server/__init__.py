"""The HTTP server: every dialect's routes on one port, with limits, access checks and metrics."""
