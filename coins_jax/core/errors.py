"""The exceptions that commands show without a traceback."""


class UserError(Exception):
    """A fault in the user's files, settings or set-up. The message is one line with a remedy."""


class Stopped(Exception):
    """The run was told to stop, and has saved its progress."""
