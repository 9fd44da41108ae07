"""Measured rows: their CSV file, and the tables, verdicts and plots that are made of them."""
