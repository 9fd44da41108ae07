"""Reads llama.cpp's GGUF files as the checkpoints that they were converted from."""
