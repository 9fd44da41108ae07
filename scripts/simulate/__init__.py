"""A simulated Mac: what real graphs would cost there. See docs/simulator.md."""

import sys

sys.modules.setdefault("torch", None)  # or transformers would spend seconds on importing it
