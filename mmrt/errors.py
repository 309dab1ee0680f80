"""Errors, named after TensorFlow's status codes.

Each is also the built-in exception that Python code would catch in its place.
"""

import errno


class Error(Exception):
    """The base of every error that mmrt raises."""

    def __str__(self) -> str:
        # KeyError would quote the message.
        return Exception.__str__(self)


class NotFoundError(Error, FileNotFoundError, KeyError):
    """A file, region, tensor or node does not exist."""


class InvalidArgumentError(Error, ValueError):
    """An argument, feed or graph is wrong in itself."""


class DataLossError(Error, ValueError):
    """A file is damaged, cut short or not a model."""


class FailedPreconditionError(Error, RuntimeError):
    """The object is closed, uninitialised or otherwise not ready for this call."""


class OutOfRangeError(Error, EOFError, IndexError):
    """A read passed the end. `data` holds the bytes that were there."""

    def __init__(self, message: str, data: bytes | memoryview = b"") -> None:
        super().__init__(message)
        self.data = data


class UnimplementedError(Error, NotImplementedError):
    """mmrt does not handle this op, attribute, dtype or call."""


class ResourceExhaustedError(Error, OSError, MemoryError):
    """Memory, disk space or descriptors ran out, or a stated limit was passed."""


class PermissionDeniedError(Error, PermissionError):
    """The operating system refused access to a file."""


class UnknownError(Error, OSError):
    """Any other failure of the operating system."""


_BY_ERRNO: dict[int | None, type[Error]] = {
    **dict.fromkeys((errno.ENOENT, errno.ENOTDIR), NotFoundError),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), PermissionDeniedError),
    **dict.fromkeys((errno.EBADF, errno.EINVAL, errno.ENAMETOOLONG, errno.ELOOP), InvalidArgumentError),
    **dict.fromkeys((errno.EISDIR, errno.EEXIST, errno.ENOTEMPTY), FailedPreconditionError),
    **dict.fromkeys(
        (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE), ResourceExhaustedError
    ),
}


def from_os_error(error: OSError, action: str) -> Error:
    """Return the mmrt error for `error`. `action` completes "cannot ...", as in "open model.mmrt"."""
    translated = _BY_ERRNO.get(error.errno, UnknownError)(f"cannot {action}: {error.strerror or error}")
    if isinstance(translated, OSError):
        translated.errno = error.errno
    return translated


def blame(error: BaseException, culprit: str) -> Error:
    """Return `error` as an mmrt error that starts by naming `culprit`, a file or a node."""
    if isinstance(error, Error):
        kind = type(error) if type(error).__module__ == __name__ else InvalidArgumentError
    else:
        kind = ResourceExhaustedError if isinstance(error, MemoryError) else InvalidArgumentError
    return kind(str(error) if str(error).startswith((f"{culprit} ", f"{culprit}:")) else f"{culprit}: {error}")
