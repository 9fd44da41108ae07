"""What a comparison comes to, in words, and what its reader should be warned of."""

from collections import Counter

from .groups import Group, paired
from .row import BASELINE, BUSY, LLAMA_CPP, MLX_LM, OURS, PAST_END_FORMAT, Row

UNLIKE_SIZES = 1.3  # Q4_K_M against MLX's 4 bits stays under it


def verdict(group: Group) -> str:
    lead, theirs = group.lead, group.best(LLAMA_CPP)
    rivals = {"its own plain decoding": group.plain, MLX_LM: group.best(MLX_LM)}
    rivals[f"the {BASELINE}"] = group.arm(BASELINE, lead[0].setting) if lead else []
    unfair = bool(theirs) and theirs[0].unfair
    if theirs and not unfair:
        tried = len(group.of(LLAMA_CPP))
        best = f" at its best of {tried} settings" * (tried > 1)
        rivals[f"{LLAMA_CPP}{best} ({theirs[0].setting})"] = theirs
    clauses = [_clause(name, lead, arm) for name, arm in rivals.items() if arm is not lead]
    withheld = "none against llama.cpp, since this build of it is unfairly slow"
    if not any(clauses):
        alone = "none, since mlx_mtp and another engine did not both run"
        return f"Verdict: {withheld if unfair else alone}."
    found = f"Verdict: {lead[0].label} decodes {'; '.join(filter(None, clauses))}."
    return found + f" There is {withheld}." * unfair


def _clause(name: str, ours: list[Row], theirs: list[Row]) -> str | None:
    if (gain := paired(ours, theirs)) is None:
        return None
    words = "faster than" if gain.mean > 1 else "slower than"
    basis = " on a single pair of runs" * (gain.pairs == 1)
    return f"{words if gain.decided else 'within noise of'} {name}, at {gain.mean:.2f}x{basis}"


def warnings(group: Group) -> list[str]:
    notes = list(dict.fromkeys(note for row in group.rows for note in row.notes if note != BUSY))
    if busy := sum(BUSY in row.notes for row in group.rows):
        notes.append(
            f"The machine was busy with other work in {busy} of {len(group.rows)} runs, which "
            "slows engines unequally; close other programs, and measure again."
        )
    if group.first.format == PAST_END_FORMAT:
        notes.append(
            "These runs wrote on past the model's end token, which flatters drafts; "
            "measure again for figures that users will see."
        )
    failures = Counter((row.label, row.error) for row in group.rows if row.error)
    notes += [f"{label} failed in {n} of its runs: {why}" for (label, why), n in failures.items()]
    if _other_model(group):
        notes.append(
            "llama.cpp began every greedy reply otherwise than mlx_mtp did; "
            "check that the GGUF is the same model."
        )
    return notes + _sizes(group)


def _sizes(group: Group) -> list[str]:
    """By the lightest arms, since older rows count a drafter's weights too."""
    ours, theirs = (
        min((arm[0].weights_mb for arm in group.of(engine)), default=0)
        for engine in (OURS, LLAMA_CPP)
    )
    (small, large), notes = sorted((ours, theirs)), []
    if large > UNLIKE_SIZES * small > 0:
        notes.append(
            f"The {'GGUF' if large == theirs else 'MLX model'} is "
            f"{large / small:.1f} times the other's size, which slows it; use like weights."
        )
    if any(row.peak_mb < row.weights_mb for row in group.best(LLAMA_CPP)):
        notes.append("llama.cpp's peak memory is under its weights: it leaves out a GPU's share.")
    return notes


def _other_model(group: Group) -> bool:
    """Another quantisation parts ways sooner or later, but seldom on each first token."""
    ours = {row.prompt: row.first_tokens[:1] for row in group.lead}
    theirs = {row.prompt: row.first_tokens[:1] for row in group.best(LLAMA_CPP)}
    shared = ours.keys() & theirs.keys()
    greedy = not group.first.option("temp")
    return greedy and len(shared) > 1 and all(ours[p] != theirs[p] for p in shared)
