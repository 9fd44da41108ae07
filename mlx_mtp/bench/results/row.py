"""One engine's run of one prompt."""

import re
from dataclasses import dataclass, field

OURS, MLX_LM, LLAMA_CPP = "mlx_mtp", "mlx-lm", "llama.cpp"
ENGINES = (MLX_LM, OURS, LLAMA_CPP)
BASELINE = "baseline"  # another copy of mlx_mtp
PLAIN, AUTO, DEPTH_0 = "plain", "auto", "depth 0"  # settings
UNFAIR = "for a fair result."  # ends a note on a build that is known to hold llama.cpp back
BUSY = "The machine was busy with other work."  # a note on one run
# Runs of the first format wrote on past the model's end token, so theirs are other figures.
FORMAT, PAST_END_FORMAT = "v2", "v1"


@dataclass
class Row:
    """The fields are the CSV's columns. A row with an `error` has no measurements."""

    chip: str
    model: str
    preset: str
    engine: str
    setting: str
    task: str
    prompt: str
    run: int
    prompt_tokens: int = 0
    tokens: int = 0  # those written, up to and including the end token
    decode_tps: float = 0.0
    prefill_tps: float = 0.0
    first_token_ms: float = 0.0
    drafted: int = 0
    accepted: int = 0
    peak_mb: float = 0.0  # the process's resident memory, or MLX's own peak if that is higher
    mlx_peak_mb: float = 0.0
    weights_mb: float = 0.0  # without the drafters
    weights: str = ""
    error: str = ""
    acceptance: list[tuple[int, int]] = field(default_factory=list)  # accepted, drafted
    verify_ms: list[tuple[int, float]] = field(default_factory=list)  # a cycle, by its tokens
    first_tokens: list[int] = field(default_factory=list)  # the reply's first few ids
    options: str = ""
    threads: int = 0  # 0 leaves it to each engine
    system: str = ""
    version: str = ""
    command: str = ""
    notes: list[str] = field(default_factory=list)
    time: str = ""
    batch: str = ""  # rows that share it were measured together, and may be paired
    cell: str = ""  # changes with anything that would change the measurement
    format: str = FORMAT

    @property
    def label(self) -> str:
        plain_mlx_lm = (self.engine, self.setting) == (MLX_LM, PLAIN)
        return self.engine if plain_mlx_lm else f"{self.engine} {self.setting}"

    @property
    def unfair(self) -> bool:
        return self.engine == LLAMA_CPP and any(note.endswith(UNFAIR) for note in self.notes)

    def option(self, name: str) -> str:
        """Its value in `options`, or nothing."""
        found = re.search(rf"\b{name}=(.*?)(?= \w+=|$)", self.options)
        return found[1] if found else ""

    @property
    def clients(self) -> int:
        """With several, the counts of tokens are totals, and `decode_tps` includes the prefill."""
        return int(given) if (given := self.option("clients")).isdecimal() else 1

    @property
    def speed_kind(self) -> str:
        return "total" if self.clients > 1 else "decode"
