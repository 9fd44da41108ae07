"""What a request reports: a response for each token, and what its drafting did."""

from collections import Counter
from dataclasses import dataclass, field
from html import escape

from mlx_lm.generate import GenerationResponse

from ..drafters import Draft


@dataclass(slots=True)
class Cycle:
    """One pass of the model. In a chain, `drafts[i]` guessed generated token `position + i`."""

    position: int
    drafter: str | None
    drafts: list[int] = field(default_factory=list)
    accepted: int = 0
    ms: float = 0.0
    parents: list[int] | None = None  # of a tree: the draft that each one follows, or -1
    depth: int = 0  # of the longest path

    def set_drafts(self, draft: Draft) -> None:
        self.drafts, self.depth = draft.ids, draft.depth
        if draft.tree and not draft.tree.is_chain:
            self.parents = [parent - 1 for parent in draft.tree.parents[1:]]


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
        """How many cycles had each number of drafts."""
        return dict(sorted(Counter(len(cycle.drafts) for cycle in self.trace).items()))

    @property
    def last_depth(self) -> int:
        return len(self.trace[-1].drafts) if self.trace else 0

    @property
    def kept_by_position(self) -> list[tuple[int, int]]:
        """By draft position: the cycles that accepted that draft, and those that made it."""
        counts = []
        for position in range(max((cycle.depth for cycle in self.trace), default=0)):
            reached = [cycle for cycle in self.trace if cycle.depth > position]
            counts.append((sum(cycle.accepted > position for cycle in reached), len(reached)))
        return counts

    @property
    def acceptance(self) -> list[float]:
        """By draft position: of the cycles that drafted so far, the share that accepted it."""
        return [accepted / made for accepted, made in self.kept_by_position]

    def count(self, cycle: Cycle | None, from_draft: bool) -> None:
        """A token is being sent. A cycle counts from its first one, so a stop cuts both."""
        if cycle:
            self.trace.append(cycle)
            self.cycles += 1
            self.drafted += len(cycle.drafts)
        if from_draft:
            self.trace[-1].accepted += 1
            self.accepted += 1

    def summary(self) -> str:
        """The lines that follow a generation."""
        lines = []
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
        return _summary_as_html(self.summary(), self.mtp_off)


@dataclass
class Response(GenerationResponse):
    """mlx-lm's response, with the drafting statistics so far."""

    stats: Stats = field(kw_only=True)
    cached_tokens: int = field(default=0, kw_only=True)  # of the prompt, from the prefix cache

    def summary(self) -> str:
        """The lines that follow a generation."""
        return (
            f"Prompt: {self.prompt_tokens} tokens, {self.prompt_tps:.1f} tokens/s\n"
            f"Generation: {self.generation_tokens} tokens, {self.generation_tps:.1f} tokens/s\n"
            f"{self.stats.summary()}\n"
            f"Peak memory: {self.peak_memory:.3f} GB"
        )

    def _repr_html_(self) -> str:
        return _summary_as_html(self.summary(), self.stats.mtp_off)


def _summary_as_html(summary: str, mtp_off: str | None) -> str:
    """For Jupyter: a table with a row for each "name: value" line."""
    rows = []
    if mtp_off:  # a terminal has had the warning, but a table may be read much later
        summary += f"\nMTP is off: {mtp_off}"
    for line in summary.splitlines():
        name, _, value = line.partition(": ") if ": " in line else ("", "", line)
        cells = f'<th>{escape(name)}</th><td style="text-align:left">{escape(value)}</td>'
        rows.append(f"<tr>{cells}</tr>")
    return f"<table>{''.join(rows)}</table>"
