"""Reaches a verdict on each case that a model uses."""

import logging
import math
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import mlx.core as mx
from huggingface_hub.utils import tqdm

from ...errors import first_line
from ...machine import wired
from ..backend import TOKEN_BUCKETS, Backend, Case, Launch
from .profile import Profile, Verdict
from .recording import Use
from .trial import MAX_LAYERS, Trial

log = logging.getLogger("mlx_mtp")

FIRST_USE_SECONDS = 17  # no check begins later than this, so that all end within 20
CONFIRMING_SECONDS = 4  # the part of those kept for whole passes
MARGIN = 1.03  # a smaller gain is noise
LANDSLIDE = 3.0  # a gain that no noise explains, and that is not worth waiting for stock to repeat
CHAIN_SECONDS = 0.01

# Times one pass of the model over so many rows.
PassTimer = Callable[[int], float]


class Tuner:
    """Takes over a backend: from now on, a case without a verdict runs on stock MLX."""

    def __init__(self, backend: Backend) -> None:
        self.profile = Profile(backend)
        self._backend = backend
        self._warned: set[str] = set()
        backend.decide = self.profile.launch
        backend.plan.clear()

    def check(self, uses: dict[Case, Use], time_pass: PassTimer, thorough: bool = False) -> bool:
        """Judge the cases that have no verdict, within a time limit. Returns whether any was due.

        With `thorough`, judge all of them again, with every launch setting and without a limit.
        """
        deadline = math.inf if thorough else time.monotonic() + FIRST_USE_SECONDS
        judged: list[Case] = []

        def due() -> list[Case]:
            fresh = (case for case in uses if thorough or not self.profile.verdict(case))
            cases = (c for c in fresh if c not in judged and self._is_reached(c, uses))
            return sorted((c for c in cases if c.op not in self.profile.failures), key=_urgency)

        if cases := due():
            log.info("Checking the kernels on this machine (the verdicts are kept)...")
            try:
                with wired(), tqdm(desc="Kernels", unit="case", leave=False, disable=None) as bar:
                    # A case that loses to stock brings those of its fallback into use.
                    while (left := due()) and time.monotonic() < deadline - CONFIRMING_SECONDS:
                        bar.total = len(judged) + len(left)
                        with suppress(MemoryError):  # no verdict: there may be room next time
                            self._judge(left[0], uses[left[0]], thorough)
                        judged.append(left[0])
                        bar.update()
                    self._confirm(judged, time_pass, deadline)
            finally:
                self.profile.save()
                self._backend.plan.clear()
        self._warn(case.op for case in uses)
        return bool(cases)

    def _is_reached(self, case: Case, uses: dict[Case, Use]) -> bool:
        def falls_back(caller: Case) -> bool:
            decided = self.profile.verdict(caller) or caller.op in self.profile.failures
            return bool(decided) and not self.profile.launch(caller)

        return any(caller is None or falls_back(caller) for caller in uses[case].callers)

    def _judge(self, case: Case, use: Use, thorough: bool) -> None:
        trial = Trial(self._backend, case, use.method, use.calls)
        best = Verdict(None, 0.0)
        for launch in self._backend.launches(case):
            if best.launch and not thorough:
                break
            if failure := self._failure(trial, case, launch):
                self.profile.failures[case.op] = failure
                return
            if best.launch:
                gain = _gain(trial, launch, best.launch, rounds=9)
                best = Verdict(launch, best.speedup * gain, best.timed) if gain > MARGIN else best
            else:
                inherited = (
                    self._landslide(case, launch) if case.tokens > 4 or not thorough else 0.0
                )
                gain = inherited or _gain(trial, launch, None, 9 if thorough else 3)
                best = Verdict(
                    launch if gain > MARGIN else None, max(gain, best.speedup), not inherited
                )
        self.profile.set(case, best)

    def _failure(self, trial: Trial, case: Case, launch: Launch) -> str | None:
        try:
            with self.profile.risking(case.op):
                outputs = trial.result(launch)
        except Exception as error:  # whatever a compiler or a driver raises
            if re.search(r"insufficient memory|out ?of ?memory|malloc", repr(error), re.IGNORECASE):
                raise MemoryError from error
            lines = str(error).splitlines()
            cause = next((line.strip() for line in lines if "error:" in line), first_line(error))
            return f"it did not run ({cause})"
        return None if trial.is_right(outputs) else "it gave a wrong answer"

    def _landslide(self, case: Case, launch: Launch) -> float:
        """On a CPU stock takes seconds for many rows, so a great gain on fewer carries over."""
        fewer = TOKEN_BUCKETS[: TOKEN_BUCKETS.index(case.tokens)]
        verdict = self.profile.verdict(case._replace(tokens=fewer[-1])) if fewer else None
        if verdict and verdict.launch == launch and mx.default_device() == mx.cpu:
            return verdict.speedup if verdict.speedup > LANDSLIDE else 0.0
        return 0.0

    def _confirm(self, cases: list[Case], time_pass: PassTimer, deadline: float) -> None:
        """Gains in a chain of one operation can vanish in a whole pass, so time that both ways."""
        for rows in sorted({case.tokens for case in cases if case.tokens <= 16}):
            won = {
                case: verdict
                for case in cases
                if case.tokens == rows and case.context <= 256 and self.profile.launch(case)
                if (verdict := self.profile.verdict(case)) and verdict.speedup < LANDSLIDE
            }
            # One row is plain decoding, which gets no benefit of the doubt.
            ours, stock, margin = math.inf, math.inf, MARGIN if rows > 1 else 1.0
            for done in range(3 if won else 0):
                if time.monotonic() > deadline:
                    return
                self._backend.plan.clear()
                ours = min(ours, time_pass(rows))
                self._backend.plan.update(dict.fromkeys(won))
                stock = min(stock, time_pass(rows))
                if done and ours <= stock * margin:
                    break
            for case in won if ours > stock * margin else ():
                self.profile.set(case, Verdict(None, stock / ours))

    def _warn(self, used: Iterable[str]) -> None:
        failed = sorted(self.profile.failures.keys() & set(used) - self._warned)
        if failed:
            self._warned.update(failed)
            log.warning(
                "Using stock MLX in place of %s. Please report this with the output of "
                "'mlx_mtp doctor'; to check again, delete %s.",
                "; ".join(f"the {op} kernel, as {self.profile.failures[op]}" for op in failed),
                self.profile.path,
            )


def _urgency(case: Case) -> tuple[bool, int]:
    """If time runs out, what is left for the next start should be what is needed least."""
    return case.context > 256, case.tokens


def _gain(trial: Trial, launch: Launch, rival: Launch | None, rounds: int) -> float:
    """How many times faster `launch` is. Noise only adds time, so each side's best counts."""
    ours, theirs = (min(trial.seconds(one, 1) for _ in range(2)) for one in (launch, rival))
    if theirs > CHAIN_SECONDS and theirs > LANDSLIDE * ours:
        return theirs / ours
    # Short calls are chained, or the wait for the device is all that would be measured.
    length = max(2, min(2 * MAX_LAYERS, int(CHAIN_SECONDS / theirs)))
    ours = theirs = math.inf
    for _ in range(rounds):
        ours = min(ours, trial.seconds(launch, length))
        theirs = min(theirs, trial.seconds(rival, length))
    return theirs / ours
