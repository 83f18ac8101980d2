"""llama.cpp, through the low-level API of llama-cpp-python, and the GGUF files that it reads."""
