"""The prompts that checks and benchmarks use. The bundled head was trained on none of them."""

from itertools import cycle, islice
from typing import Any

from ..tokenizing import encode_chat, encode_raw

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

TOOL = """{"name": "book_room", "description": "Reserve a meeting room.", "parameters": {
  "room": "string", "date": "YYYY-MM-DD", "start": "HH:MM", "minutes": "integer",
  "attendees": "list of strings", "needs_projector": "boolean"}}"""

_FAULTS = ("", "", "valve slow to close", "", "", "", "seal replaced", "", "sensor reset", "", "")
LOG = "\n".join(
    f"Day {day}: pump {day * 7 % 5 + 1} ran {day * 37 % 19 + 4} hours at {day * 53 % 31 + 20} bar; "
    f"{_FAULTS[day * 3 % len(_FAULTS)] or 'no fault'}."
    for day in range(1, 121)
)

FUNCTION = """def summarise_orders(orders, start, end):
    totals = {}
    for order in orders:
        if order["date"] < start or order["date"] > end:
            continue
        customer = order["customer"]
        if customer not in totals:
            totals[customer] = {"count": 0, "amount": 0.0}
        totals[customer]["count"] += 1
        totals[customer]["amount"] += order["price"] * order["quantity"]
    rows = []
    for customer, total in totals.items():
        average = total["amount"] / total["count"]
        rows.append((customer, total["count"], round(average, 2)))
    rows.sort(key=lambda row: row[2], reverse=True)
    return rows"""
# As an agent's tool shows a file. The numbers break every line's match with the reply.
NUMBERED = "\n".join(f"{n:6}\t{line}" for n, line in enumerate(FUNCTION.splitlines(), 1))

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
    "rewrite": tuple(
        f"{NUMBERED}\n\nRewrite this function with {old} renamed to {new}. "
        "Reply with the code alone, without the line numbers."
        for old, new in (("totals", "by_customer"), ("rows", "summary"))
    ),
    "reasoning": (
        "A tank fills in 6 hours by one pipe and in 9 by another, and a drain empties it in 12. "
        "How long does it take to fill with all three open? Think step by step.",
        "Five runners finish a race. Ida beats Jon but not Kai. Lea finishes right after Jon, and "
        "Max is last. Work out the order, and justify each place.",
    ),
    "short": ("Which planet has the shortest year? Answer in one sentence.",),
    "tool": (
        f"You can call this tool:\n{TOOL}\n\nReply with JSON calls only. Book the Oak room for 45 "
        "minutes at 9:30 on 2, 3 and 4 March 2027, for design and sales, with a projector.",
    ),
    "long": (f"{LOG}\n\nSummarise this log, and list the days on which a seal was replaced.",),
}


def encode(tokenizer: Any, text: str, **template_kwargs: Any) -> list[int]:
    """`text` as a user's message, if the model has a chat template."""
    if not tokenizer.has_chat_template:
        return encode_raw(tokenizer, text)
    return encode_chat(tokenizer, [{"role": "user", "content": text}], **template_kwargs)


def padded(tokenizer: Any, text: str, count: int) -> str:
    """`text` after about `count` tokens of an unrelated file and log."""
    filler = tokenizer.encode(f"{FILE}\n{LOG}\n", add_special_tokens=False)
    return f"{tokenizer.decode(list(islice(cycle(filler), count - 1)))}\n\n{text}"
