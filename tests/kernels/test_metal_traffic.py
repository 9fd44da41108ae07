"""More tokens must not mean more reads of the weights, cache or state. Counted, not timed."""

import pytest
from emulator import require_emulator
from emulator.traffic import WORKLOADS, counted, least


@pytest.mark.parametrize("name", WORKLOADS)
def test_four_tokens_read_each_byte_once(name):
    require_emulator()
    workload = WORKLOADS[name]
    # Lanes that share a quantisation group each load its scale and bias.
    most = 1.6 if "-bit" in name and "16" not in name else 1
    assert 1 <= counted(workload, 4) / least(workload) <= most
