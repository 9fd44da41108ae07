"""Runs presets x engines x depths x prompts x runs. `compare` is one small sweep."""
