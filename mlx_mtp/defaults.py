"""Defaults that the commands and the Python API share."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
