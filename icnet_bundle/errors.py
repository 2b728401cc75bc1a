"""The one error that users are meant to see."""


class InputError(ValueError):
    """Input that is refused. The message is one line, which names the file or setting and the cause."""
