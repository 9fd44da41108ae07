"""llama.cpp, through its own server. Only the server can speculate."""

from ...errors import MTPError
from .base import Job, Outcome
from .child import llama_environment
from .gguf_files import Gguf
from .llama_build import Build
from .llama_settings import MTP, request
from .server import Server


class LlamaEngine(Server):
    def __init__(self, build: Build, gguf: Gguf, flags: list[str]) -> None:
        self.weight_bytes, self.notes = gguf.size, list[str]()
        self._must_draft = MTP in flags
        command = [str(build.server), "--model", str(gguf.path), *flags]
        super().__init__("llama-server", command, llama_environment())

    def run(self, job: Job) -> Outcome:
        reply = self.post("/completion", request(job))
        timings = reply["timings"]
        if timings["prompt_n"] != len(job.ids):
            raise MTPError("llama-server did not read the whole prompt afresh; update llama.cpp")
        if self._must_draft and len(reply["tokens"]) > 3 and not timings.get("draft_n"):
            raise MTPError("llama-server made no MTP drafts; update it, or use a GGUF with a head")
        # Not its tokens per second, in which some builds count the first token but not its time.
        seconds = timings["prompt_ms"] / 1000, timings["predicted_ms"] / 1000
        drafts = timings.get("draft_n", 0), timings.get("draft_n_accepted", 0)
        return Outcome(reply["tokens"], *seconds, *drafts)
