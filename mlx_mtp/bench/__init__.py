"""Measurements of a loaded model and of this machine, for the commands that report on them."""
