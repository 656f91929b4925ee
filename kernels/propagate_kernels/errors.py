"""The errors that the kernels raise on purpose."""


class KernelError(Exception):
    """A formula cannot be compiled or run. The message is written for the end user."""


class UnsupportedError(KernelError):
    """A formula uses something that has no kernel."""


class Disagreement(KernelError):
    """A CUDA kernel does not give the CPU's bits. That is a bug, and never a reason to go on."""


class GpuFailure(KernelError):
    """The card or its driver has failed. The CPU could do the same work."""


class GpuOutOfMemory(GpuFailure):
    """Other work, or this work later, may still fit."""
