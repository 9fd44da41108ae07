"""What a generation's drafting did."""

from collections import Counter
from dataclasses import dataclass, field
from html import escape


@dataclass(slots=True)
class Cycle:
    """One pass of the model. `drafts[i]` was the guess at generated token `position + i`."""

    position: int
    drafter: str | None
    drafts: list[int]
    accepted: int = 0
    ms: float = 0.0


@dataclass
class Stats:
    """Running totals, shared by all the responses of one call."""

    backend: str
    mtp_off: str | None = None  # why the head does not draft, if it does not
    cycles: int = 0
    drafted: int = 0
    accepted: int = 0
    trace: list[Cycle] = field(default_factory=list, repr=False)

    @property
    def depths(self) -> dict[int, int]:
        """How many cycles ran at each depth."""
        return dict(sorted(Counter(len(cycle.drafts) for cycle in self.trace).items()))

    @property
    def kept_by_position(self) -> list[tuple[int, int]]:
        """By draft position: the cycles that kept that draft, and those that made it."""
        counts = []
        for position in range(max(self.depths, default=0)):
            reached = [cycle for cycle in self.trace if len(cycle.drafts) > position]
            counts.append((sum(cycle.accepted > position for cycle in reached), len(reached)))
        return counts

    @property
    def acceptance(self) -> list[float]:
        """By draft position: of the cycles that drafted so far, the share that kept that draft."""
        return [kept / made for kept, made in self.kept_by_position]

    def summary(self) -> str:
        """The lines that follow a generation."""
        lines = [f"MTP is off: {self.mtp_off}"] if self.mtp_off else []
        if self.drafted:
            by_position = " ".join(f"{share:.0%}" for share in self.acceptance)
            lines.append(
                f"Drafts: {self.accepted} of {self.drafted} accepted; by position: {by_position}"
            )
        if not self.mtp_off and self.cycles >= 16 and self.depths.get(0, 0) > self.cycles / 2:
            lines.append("Drafting did not pay on this text and machine, so it was mostly off")
        if self.cycles:
            depths = ", ".join(f"{count} at depth {depth}" for depth, count in self.depths.items())
            lines.append(f"Cycles: {depths}")
        return "\n".join([*lines, f"Kernels: {self.backend}"])

    def _repr_html_(self) -> str:
        return summary_as_html(self.summary())


def summary_as_html(summary: str) -> str:
    """For Jupyter: a table with a row for each "name: value" line."""
    rows = []
    for line in summary.splitlines():
        name, _, value = line.partition(": ") if ": " in line else ("", "", line)
        cells = f'<th>{escape(name)}</th><td style="text-align:left">{escape(value)}</td>'
        rows.append(f"<tr>{cells}</tr>")
    return f"<table>{''.join(rows)}</table>"
