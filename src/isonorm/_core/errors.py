"""The error for bad input."""


class ArgumentError(ValueError, RuntimeError):
    """A bad argument. torch raises either base class, and code that catches those keeps working."""
