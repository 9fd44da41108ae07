"""What all backends share: deciding, call by call, between a kernel and stock MLX."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, NamedTuple

from . import examples
from .cases import Case
from .reference import Kernels

Launch = tuple[int, ...]  # a kernel's launch settings, whose meaning is the kernel's own
Plan = Mapping[str, int]  # the operations that are on, each with the index of its launch settings

# Operations are turned on in these groups, each where it makes a whole pass faster.
FUSIONS, EXPERTS, PRODUCTS, ATTENTION = "fusions", "experts", "products", "attention"


class Op(NamedTuple):
    """All that is known of one kernel."""

    reference: Callable[..., Any]  # the method of `Kernels` that defines it
    example: Callable[..., examples.Arguments]  # a call like the given one, with random inputs
    case: Callable[..., Case | None]  # of a call; None if no kernel could take it
    # The settings for a case, the likeliest to win first. Empty if the kernel does not take it.
    launches: Callable[[Any, Case], Sequence[Launch]]
    run: Callable[..., Any]  # takes the backend, the case, the launch, and the call's arguments
    group: str = FUSIONS
    agrees: Callable[..., bool] = examples.agrees  # whether an example's result is the reference's

    @property
    def name(self) -> str:
        return self.reference.__name__


class Undecided(Exception):
    """A kernel cannot be checked on this call, since MLX is tracing its weights."""


class Backend(Kernels):
    """Kernels for one kind of device. A call runs on one if that is in the plan, and is right."""

    ops: ClassVar[Sequence[Op]]
    # What a plan can turn on that is no kernel, and so needs no check.
    switches: ClassVar[Sequence[str]] = ()
    # Where stock MLX is no match for the kernels, they are not timed against it, and read prompts.
    stock_competes = True
    version: str  # changes with the kernels' sources, so that results on older ones lapse
    withheld = ""  # which of its kernels are not even tried on this device, and why

    def __init__(self) -> None:
        super().__init__()
        self.plans: dict[tuple[int, str], Plan] = {}  # by the tokens and the context
        self.default_plan: Plan = dict.fromkeys([*(op.name for op in self.ops), *self.switches], 0)
        self.check: Callable[[Op, Case, Launch, examples.Arguments], bool] = lambda *_: True
        self.forget_stored_times: Callable[[], None] = lambda: None
        self.chosen: dict[Case, Launch | None] = {}
        self.derived: dict[Any, Any] = {}  # what is built from those choices, such as traces
        self.undecided = 0  # calls that went to stock MLX for now
        for op in self.ops:
            setattr(self, op.name, partial(self._dispatch, op, getattr(self, op.name)))

    def group(self, group: str) -> list[str]:
        names = [op.name for op in self.ops if op.group == group]
        return [*names, *self.switches] if group == FUSIONS else names

    def untimed_plan(self) -> Plan:
        """For a pass that was never timed: the kernels that take launches away, and add none."""
        return dict.fromkeys(self.group(FUSIONS) + self.group(ATTENTION), 0)

    def plan_for(self, tokens: int, context: str = "") -> Plan:
        return self.plans.get((tokens, context), self.default_plan)

    def follow(self, tokens: int, context: str, plan: Plan, seconds: float | None) -> None:
        """Use `plan` for such passes, which take so long with it, if that is known."""
        if self.plans.get((tokens, context)) != plan:
            self.plans[tokens, context] = plan
            self.forget_choices()
        if seconds and not context:
            self.pass_seconds[tokens] = seconds

    def forget_times(self) -> None:
        super().forget_times()
        self.forget_stored_times()

    @contextmanager
    def trying(self, tokens: int, context: str, plan: Plan) -> Iterator[None]:
        before, self.plans = self.plans, self.plans | {(tokens, context): plan}
        self.forget_choices()
        try:
            yield
        finally:
            self.plans = before
            self.forget_choices()

    def launches(self, case: Case) -> Sequence[Launch]:
        taken = case.tokens <= self.max_decode_tokens or not self.stock_competes
        return (
            next(op for op in self.ops if op.name == case.op).launches(self, case) if taken else ()
        )

    def forget_choices(self) -> None:
        self.chosen.clear()
        self.derived.clear()

    def _dispatch(self, op: Op, fallback: Callable[..., Any], *args: Any) -> Any:
        if (case := op.case(*args)) is None:
            return fallback(*args)
        launch = self.chosen[case] if case in self.chosen else self._choose(op, case, args)
        return op.run(self, case, launch, *args) if launch else fallback(*args)

    def _choose(self, op: Op, case: Case, args: examples.Arguments) -> Launch | None:
        launches, index = self.launches(case), self.plan_for(*case[2:]).get(op.name)
        launch = launches[min(index, len(launches) - 1)] if launches and index is not None else None
        try:
            self.chosen[case] = launch if launch and self.check(op, case, launch, args) else None
        except Undecided:
            self.undecided += 1
        return self.chosen.get(case)
