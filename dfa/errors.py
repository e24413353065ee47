"""The exceptions that users are meant to see."""


class DfaError(Exception):
    """A problem that the user can fix. The message names the cause."""


class SharedError(DfaError):
    """Raised on every rank at once, so the job can end without an abort."""


class LearningWarning(UserWarning):
    """A run has finished, and its model is of no use."""


def explain(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return f"out of memory: {error}".removesuffix(": ")
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
