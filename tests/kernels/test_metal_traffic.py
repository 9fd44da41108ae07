"""More tokens must not mean more reads of the weights, cache or state. Counted, not timed."""

import pytest
from emulator import require_emulator
from emulator.traffic import WORKLOADS, counted, least


@pytest.mark.parametrize("name", WORKLOADS)
def test_four_tokens_read_what_the_fewest_read(name):
    require_emulator()
    workload = WORKLOADS[name]
    one = counted(workload, workload.tokens[0])
    # Lanes that share a quantisation group each load its scale and bias.
    assert 1 <= one / least(workload) <= (1.6 if name == "attend, Qwen, 4-bit" else 1.2)
    assert counted(workload, 4) <= 1.1 * one
