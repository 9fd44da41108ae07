"""The prompts that checks and benchmarks use. The bundled head was trained on none of them."""

from typing import Any

FILE = '''import json
from pathlib import Path


class Ledger:
    """Keeps the balance of each account in a JSON file."""

    def __init__(self, path):
        self.path = Path(path)
        self.balances = {}
        if self.path.exists():
            self.balances = json.loads(self.path.read_text())

    def open_account(self, name):
        if name in self.balances:
            raise ValueError(f"{name} already exists")
        self.balances[name] = 0

    def deposit(self, name, amount):
        if amount <= 0:
            raise ValueError("the amount must be positive")
        self.balances[name] += amount

    def withdraw(self, name, amount):
        if amount > self.balances[name]:
            raise ValueError("not enough money")
        self.balances[name] -= amount

    def transfer(self, source, target, amount):
        self.withdraw(source, amount)
        self.deposit(target, amount)

    def richest(self):
        return max(self.balances, key=self.balances.get)

    def total(self):
        return sum(self.balances.values())

    def save(self):
        self.path.write_text(json.dumps(self.balances, indent=2))
'''

PROMPTS = {
    "code": (
        "Write a Python class for a ring buffer with push, pop and peek methods.",
        "Write a Python function that parses a cron expression into a dictionary of fields.",
        "Write a JavaScript function that groups orders by customer and sums the totals.",
        "Write a Python script that renames the photos in a folder by the date they were taken.",
    ),
    "prose": (
        "Tell a story about a ferry pilot who finds a violin on her last crossing.",
        "Describe a walk through a harbour town on the morning after a storm.",
    ),
    "factual": (
        "Explain why the salt content of the Baltic Sea is lower than that of the Atlantic.",
        "How does a canal lock raise a boat? Explain each step.",
    ),
    "edit": (
        f"```python\n{FILE}```\n\nRepeat this file exactly, but rename the class Ledger to Bank.",
    ),
}


def encode(tokenizer: Any, text: str) -> list[int]:
    """`text` as a user's message, if the model has a chat template."""
    if not tokenizer.has_chat_template:
        return tokenizer.encode(text)
    message = {"role": "user", "content": text}
    return tokenizer.apply_chat_template([message], add_generation_prompt=True)
