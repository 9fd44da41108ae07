# `mlx_mtp bench` runs this when it is given no file. Copy it, with presets.ini, to make your own.
version: 1

# Left out, this is the small default model, whose GGUF is written for you.
# model: mlx-community/Qwen3.6-27B-4bit
# gguf: /models/Qwen3.6-27B-Q4_K_M.gguf

models-preset: presets.ini
presets: [thinking-coder, thinking-coder-kv8, thinking-general, instruct]

engines: [mlx-lm, mlx_mtp, llama.cpp]
depths: [0, 1, 2, 3, 4, auto]

# A task ("code") stands for all its prompts. Add your own as {name: text}.
prompts: [code-1, factual-1, reasoning-1, creative-1, short, edit, rewrite-1, tool, long]
runs: 3
tokens: 256
