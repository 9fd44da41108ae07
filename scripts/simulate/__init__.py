"""A simulated Mac: what real graphs would cost there. See docs/simulator.md."""
