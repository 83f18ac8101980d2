"""GGUF's name for the type of a file's weights."""


def file_type_name(kind: str) -> str:
    """A member of `gguf.LlamaFileType`, which is not imported here, since the converter has a gguf of its own."""
    return "ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"
