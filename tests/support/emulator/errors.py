"""What the emulator raises."""


class CompileError(RuntimeError):
    """The source breaks a rule of its language, or uses something that the shim lacks."""


class KernelFault(Exception):
    """The launch broke a limit, or the kernel misbehaved while running."""
