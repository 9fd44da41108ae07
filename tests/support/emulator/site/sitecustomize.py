"""scripts/emulate puts this folder on Python's path, so that child processes are emulated too."""

from emulator.mac import become_a_mac

become_a_mac()
