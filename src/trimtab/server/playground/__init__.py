"""The playground: its files, and the routes that only it needs. It generates through OpenAI's routes."""
