"""The programs that are compared. Each runs in a process of its own, and is given token ids."""
