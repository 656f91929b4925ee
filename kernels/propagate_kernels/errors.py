"""The errors that the kernels raise on purpose."""


class KernelError(Exception):
    """A formula cannot be compiled or run. The message is written for the end user."""


class UnsupportedError(KernelError):
    """A formula uses something that has no kernel."""
