"""llama.cpp, through its own server. Only the server can speculate."""

from ...checkpoints import Gguf
from ...errors import MTPError
from .base import Job, Outcome
from .child import llama_environment
from .llama_build import Build
from .llama_settings import KINDS, request
from .server import Server


class LlamaEngine(Server):
    def __init__(self, build: Build, files: list[Gguf], flags: list[str]) -> None:
        """`files` are the model's, and then that of any drafter which `flags` name."""
        self.weight_bytes, self.notes = sum(file.nbytes for file in files), list[str]()
        self._must_draft = any(kind in flags for kind in KINDS)
        command = [str(build.server), "--model", str(files[0].path), *flags]
        super().__init__("llama-server", command, llama_environment())

    def run(self, job: Job) -> Outcome:
        bodies = [request(job, ids) for ids in job.prompts]
        answers, seconds = self.post_together("/completion", bodies)
        replies, timings = ([answer[key] for answer in answers] for key in ("tokens", "timings"))
        if [each["prompt_n"] for each in timings] != list(map(len, job.prompts)):
            raise MTPError("llama-server did not read the whole prompt afresh; update llama.cpp")
        drafted = sum(each.get("draft_n", 0) for each in timings)
        if self._must_draft and not drafted and max(map(len, replies)) > 3:
            raise MTPError("llama-server made no drafts; update it, or check its drafter's GGUF")
        # Not its tokens per second, in which some builds count the first token but not its time.
        first = max(each["prompt_ms"] for each in timings) / 1000
        rest = timings[0]["predicted_ms"] / 1000 if len(answers) == 1 else seconds - first
        accepted = sum(each.get("draft_n_accepted", 0) for each in timings)
        return Outcome(replies, first, rest, drafted, accepted)
