"""Defaults and limits that the commands and the Python API share."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_DEPTH = 31  # drafts in one pass
DTYPES = ("float16", "bfloat16", "float32")
