"""Errors that the user can put right. Scripts print them without a traceback."""


class UserError(ValueError):
    """A bad file, setting or model. The message says what, where and what to do."""


class RowError(UserError):
    """A fault in one row of a data file. The reader adds the file and line."""
