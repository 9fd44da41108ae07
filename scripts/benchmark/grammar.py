"""Times strict JSON, whose forced tokens are drafted, against free text."""

import json
from functools import partial
from typing import Any

import click

from mlx_mtp.cli.options import DEFAULT_MODEL

from .paired import begin_report, interleave, report

TEXT, COUNT = {"type": "string", "maxLength": 24}, {"type": "integer", "minimum": 0, "maximum": 999}
KEYS = {
    "first_name": TEXT,
    "last_name": TEXT,
    "age_in_years": COUNT,
    "home_city": TEXT,
    "home_country": TEXT,
    "job_title": TEXT,
    "years_of_experience": COUNT,
    "is_married": {"type": "boolean"},
    "number_of_children": COUNT,
    "favourite_food": TEXT,
}
SCHEMA = {"type": "object", "properties": KEYS, "required": [*KEYS], "additionalProperties": False}
PEOPLE = ("a baker in Lyon", "a pilot in Oslo", "a teacher in Lima", "a nurse in Osaka")


@click.command()
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--rounds", default=3, show_default=True)
def grammar(model: str, rounds: int) -> None:
    """Tokens per second through the server, for a schema with ten keys."""
    from .serving import serving

    def speed(person: str, **fields: Any) -> float:
        messages = [{"role": "user", "content": f"Invent {person}, and describe that person."}]
        reply = client.chat.completions.create(
            model="", messages=messages, temperature=0, reasoning_effort="none", extra_body=fields
        )
        if "json_schema" in fields:
            assert json.loads(reply.choices[0].message.content).keys() == KEYS.keys()
        return reply.timings["predicted_per_second"]

    arms = {
        "JSON": partial(speed, json_schema=SCHEMA),
        "free text": partial(speed, max_tokens=100),
        "JSON at depth 0": partial(speed, json_schema=SCHEMA, depth=0),
    }
    with serving(model) as (client, _):
        interleave(arms, PEOPLE[:1])  # the controller has yet to measure its costs
        speeds = interleave(arms, PEOPLE, rounds)
    begin_report()
    for other in ("free text", "JSON at depth 0"):
        report(f"strict JSON against {other}", speeds["JSON"], speeds[other], "tokens/s")
