"""llama.cpp, as the package trimtab_engine holds it, and the GGUF files that it reads."""
