"""Decides where each kernel runs. A case has to pass three stages before its kernel is used.

1. Alone, the kernel must be right and faster than its fallback. This holds for any model.
2. A whole pass of the model must be faster with it.
3. The whole model must give stock MLX's logits and caches with it.

The last two are left out where the caller has no `WholeModel` to give.
"""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import mlx.core as mx
from huggingface_hub.utils import tqdm

from ...machine import wired
from ..backend import CONTEXT_BUCKETS, TOKEN_BUCKETS, Backend, Case, Launch, Plan
from .faults import Inconclusive, KernelError, blaming, is_passing
from .priority import alike, by_expected_gain, group
from .profile import Profile, TuneResult
from .recording import Use
from .trial import LANDSLIDE, Trial
from .whole_model import MODEL_TOLERANCE, WholeModel, largest_error

log = logging.getLogger("mlx_mtp")

FIRST_USE_SECONDS = 15  # no case begins later than this, which leaves 5 for the last stage
MARGIN = 1.03  # a smaller gain is noise
PASS_ROUNDS = 5
ONLY_IN_A_PASS = "submit_every"  # it computes nothing, so alone there is nothing to check
# A gain in a whole pass of the second token count is taken to hold for the first.
LIKE_PASS = {2: 4, 3: 4, 16: 8}


class Tuner:
    """Takes over a backend: from now on, a case that has not passed runs on stock MLX."""

    def __init__(self, backend: Backend) -> None:
        self.profile = Profile(backend)
        self._backend = backend
        self._model_profile: Profile | None = None
        self._pending: dict[Case, TuneResult] = {}  # what awaits only the last stage
        self._warned: set[str] = set()
        backend.decide = self.launch
        backend.plan.clear()

    @property
    def profiles(self) -> list[Profile]:
        return list(filter(None, (self.profile, self._model_profile)))

    @property
    def failures(self) -> dict[str, str]:
        """Why each barred operation is barred."""
        return {op: why for profile in self.profiles for op, why in profile.failures.items()}

    def launch(self, case: Case) -> Launch | None:
        """The settings that have passed every stage, if any have."""
        launches = {profile.launch(case) for profile in self.profiles}
        return launches.pop() if len(launches) == 1 and not self._lacks_pass(case) else None

    def left(self, uses: dict[Case, Use]) -> list[Case]:
        """The cases that decoding can reach, and that have a stage still to go."""
        return [c for c in uses if self._is_reached(c, uses) and not self._is_decided(c)]

    def check(
        self, uses: dict[Case, Use], model: WholeModel | None, thorough: bool = False
    ) -> bool:
        """Check what is left, within a time limit. Returns whether anything was.

        With `thorough`, check all cases again, with every launch setting and without a limit.
        """
        deadline = math.inf if thorough else time.monotonic() + FIRST_USE_SECONDS
        self._open(model)
        for profile in self.profiles if thorough else ():
            profile.forget(uses)
        if due := bool(self.left(uses)):
            log.info("Checking the kernels on this machine (the results are kept)...")
            bar = tqdm(desc="Kernels", unit="step", leave=False, disable=None)
            with self._session(), bar:
                for _ in self._steps(uses, model, thorough, lambda: time.monotonic() >= deadline):
                    bar.update()
        self._warn(uses)
        if left := self.left(uses):
            log.warning(
                "%d kernel cases (%s) are still unchecked, and run on stock MLX. The next start "
                "goes on with them, as does an idle server; 'mlx_mtp tune' checks them all.",
                len(left),
                ", ".join(sorted({case.op for case in left})),
            )
        return due

    def resume(
        self, uses: dict[Case, Use], model: WholeModel | None, interrupted: Callable[[], bool]
    ) -> bool:
        """Go on with what is left, until `interrupted`. Returns whether it came to the end."""
        self._open(model)
        with self._session():
            finished = not any(interrupted() for _ in self._steps(uses, model))
        self._warn(uses)
        return finished

    def _open(self, model: WholeModel | None) -> None:
        if model and (not self._model_profile or self._model_profile.model != model.key):
            self._model_profile, self._pending = Profile(self._backend, model.key), {}
            self._backend.plan.clear()

    @contextmanager
    def _session(self) -> Iterator[None]:
        try:
            with wired():
                yield
        finally:
            for profile in self.profiles:
                profile.save()
            self._backend.plan.clear()

    def _steps(
        self,
        uses: dict[Case, Use],
        model: WholeModel | None,
        thorough: bool = False,
        late: Callable[[], bool] = lambda: False,
    ) -> Iterator[None]:
        """Yields after each piece of work. Once `late`, it only finishes what is pending."""
        order, skipped = by_expected_gain(self._backend, uses), set[Case]()
        # A case that loses brings those of its fallback into use, so what is left can grow.
        while left := set(self.left(uses)) - skipped:
            due = [] if late() else [c for c in order if c in left and c not in self._pending]
            peers = [case for case in due if group(case) == group(due[0])]
            untried = [case for case in peers if not self.profile.result(case)]
            cases = untried[:1] or peers or [case for case in self._pending if case in left]
            if not cases:
                return
            try:
                if untried:
                    self._try_alone(cases[0], uses, thorough)
                elif model and peers:
                    self._time_passes(cases, model)
                elif model:
                    self._check_model(cases, model)
            except KernelError as error:
                self.profiles[0 if untried else 1].failures[cases[0].op] = str(error)
            except Exception as error:
                if not is_passing(error):
                    raise
                skipped.update(cases)
            yield

    def _is_decided(self, case: Case) -> bool:
        return bool(self.launch(case)) or self._has_lost(case)

    def _has_lost(self, case: Case) -> bool:
        results = (profile.result(case) for profile in self.profiles)
        barred = case.op in self.failures or self._lacks_pass(case)
        return barred or any(result and not result.launch for result in results)

    def _lacks_pass(self, case: Case) -> bool:
        return case.op == ONLY_IN_A_PASS and self._model_profile is None

    def _is_reached(self, case: Case, uses: dict[Case, Use]) -> bool:
        return any(caller is None or self._has_lost(caller) for caller in uses[case].callers)

    def _try_alone(self, case: Case, uses: dict[Case, Use], thorough: bool) -> None:
        """The first stage. Like shapes share a timing, but each one's answer is checked."""
        timed = (self.profile.result(c) for c in uses if not thorough and alike(c, case))
        shared = next((result for result in timed if result and result.timed), None)
        launches = self._backend.launches(case)
        if case.op == ONLY_IN_A_PASS:
            self.profile.set(case, TuneResult(launches[0], 1.0, timed=False))
            return
        if shared and not shared.launch:
            self.profile.set(case, shared._replace(timed=False))
            return
        trial = Trial(self._backend, case, uses[case].method, uses[case].calls)
        if shared and shared.launch and shared.launch in launches:
            self._require_right(trial, case, shared.launch)
            self.profile.set(case, shared._replace(timed=False))
            return
        best = TuneResult(None, 0.0)
        for launch in launches:
            if best.launch and not thorough:
                break
            self._require_right(trial, case, launch)
            if best.launch:
                if (gain := trial.gain(launch, best.launch, rounds=9)) > MARGIN:
                    best = TuneResult(launch, best.speedup * gain, best.timed)
            else:
                carried = self._landslide(case, launch) if case.tokens > 4 or not thorough else 0.0
                gain = carried or trial.gain(launch, None, 9 if thorough else 3)
                winner = launch if gain > MARGIN else None
                best = TuneResult(winner, max(gain, best.speedup), not carried)
        self.profile.set(case, best)

    def _require_right(self, trial: Trial, case: Case, launch: Launch) -> None:
        with blaming(self.profile.path, [case.op]):
            outputs = trial.result(launch)
        if not trial.is_right(outputs):
            raise KernelError("it gave a wrong answer")

    def _landslide(self, case: Case, launch: Launch) -> float:
        """On a CPU stock takes seconds for many tokens, so a great gain on fewer carries over."""
        fewer = [n for n in TOKEN_BUCKETS if n < case.tokens and self._backend.name == "cpu"]
        results = (self.profile.result(case._replace(tokens=n)) for n in reversed(fewer))
        result = next(filter(None, results), None)
        carries = result and result.launch == launch and result.speedup > LANDSLIDE
        return result.speedup if result and carries else 0.0

    def _time_passes(self, cases: list[Case], model: WholeModel) -> None:
        """The second stage, since a gain in a chain of one operation can vanish in a pass."""
        stored, tokens = self.profiles[1], cases[0].tokens
        untimed = []
        for case in cases:
            like = case._replace(tokens=LIKE_PASS.get(tokens, tokens))
            result = self._pending.get(like) or stored.result(like)
            if result and result.launch and result.timed and like != case:
                self._pending[case] = TuneResult(self.profile.launch(case), result.speedup, False)
            else:
                untimed.append(case)

        # Each side keeps its plan, or every pass would pay for tracing its compiled functions.
        on, off = Plan(), Plan()

        def seconds(plan: Plan) -> float:
            extra = {*self._pending, *(untimed if plan is on else ())}
            with self._using(extra, plan=plan), blaming(stored.path, [cases[0].op]):
                return model.seconds(tokens)

        if untimed and tokens <= 16 and cases[0].context <= CONTEXT_BUCKETS[0]:
            seconds(on)  # which warms up, and shows the cases that a pass has
        in_pass = [case for case in untimed if case in on]
        ours = theirs = math.inf
        for done in range(PASS_ROUNDS if in_pass else 0):
            ours, theirs = min(ours, seconds(on)), min(theirs, seconds(off))
            if done and ours < theirs:
                break
        for case in untimed:
            if case not in in_pass:
                self._pending[case] = TuneResult(self.profile.launch(case), 1.0, False)
            elif ours < theirs:
                self._pending[case] = TuneResult(self.profile.launch(case), theirs / ours)
            else:
                stored.set(case, TuneResult(None, theirs / ours))

    def _check_model(self, cases: list[Case], model: WholeModel) -> None:
        """The last stage, which finds what no kernel's own check can: a fault in the wiring."""
        stored = self.profiles[1]
        with self._using(None), blaming(stored.path, ()):
            expected = model.plain()
            if not mx.isfinite(expected[0]).all():
                raise Inconclusive  # the model overflows, which a generation reports
        allowed = MODEL_TOLERANCE[expected[0].dtype]

        def fault(ops: Collection[str]) -> str | None:
            on = {case for case in cases if case.op in ops}
            try:
                with self._using(on, any_context=True), blaming(stored.path, ops):
                    error = largest_error(model.speculative(), expected)
            except KernelError as failure:
                return str(failure)
            return None if error <= allowed else "the whole model gave a wrong answer with it"

        ops = sorted({case.op for case in cases})
        if fault(ops):
            # Some models amplify rounding, as when it changes the choice of an expert.
            with self._using(None), blaming(stored.path, ()):
                allowed += 3 * largest_error(model.speculative(), expected)
            sound: list[str] = []
            for op in ops:
                if why := fault([*sound, op]):
                    stored.failures[op] = why
                else:
                    sound.append(op)
        for case in cases:
            stored.set(case, self._pending.pop(case))

    @contextmanager
    def _using(
        self, extra: Collection[Case] | None, any_context: bool = False, plan: Plan | None = None
    ) -> Iterator[None]:
        """Run on the kernels in use and those of `extra`, or with None on stock MLX alone.

        With `any_context`, a kernel that is on only for long contexts runs on a short one too.
        """

        def decide(case: Case) -> Launch | None:
            if extra is None or case.op in self.failures:
                return None
            if case in extra:
                return self.profile.launch(case)
            longer = any_context and any(case._replace(context=n) in extra for n in CONTEXT_BUCKETS)
            return self.launch(case) or (self._backend.launches(case)[0] if longer else None)

        self._backend.decide, self._backend.plan = decide, Plan() if plan is None else plan
        try:
            yield
        finally:
            self._backend.decide, self._backend.plan = self.launch, Plan()

    def _warn(self, uses: dict[Case, Use]) -> None:
        for profile in self.profiles:
            if failed := sorted(profile.failures.keys() & {c.op for c in uses} - self._warned):
                self._warned.update(failed)
                log.warning(
                    "Using stock MLX in place of %s. Please report this with the output of "
                    "'mlx_mtp doctor'; to check again, delete %s.",
                    "; ".join(f"the {op} kernel, as {profile.failures[op]}" for op in failed),
                    profile.path,
                )
