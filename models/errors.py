"""Exceptions that callers distinguish by type."""


class PromptRejectedError(ValueError):
    """A prompt was rejected for its content. The audit records this as an outcome, and aborts on any other error."""
