"""Holds a reply to a JSON Schema. Import `constraint` late: its libraries are slow to load."""
