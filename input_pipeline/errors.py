"""The errors that a user's input can cause. The command line prints them without a traceback."""


class UserError(ValueError):
    """A mistake in what the user asked for. The message names the cause and the remedy."""


class DataError(UserError):
    """A data set that cannot be used as it is."""


class ImageError(UserError):
    """An image that cannot be read."""

    def __init__(self, file: str, cause: str) -> None:
        super().__init__(file, cause)  # Both, so that it survives the trip from a worker process.
        self.file = file
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.file}: {self.cause}"
