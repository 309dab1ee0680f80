"""What a store's exception means. Each backend has its own, and they quote the URL whole.

Only a failure that is known to pass counts as an outage. Any other might be a refusal, past which no copy is served.
"""

from __future__ import annotations

import errno
import os
import re
import socket

from mmrt import errors
from mmrt.staging.urls import scrubbed

_MOST_CAUSES = 10
_PASSING_NAMES = r"E(AGAIN|BUSY|HOSTDOWN|HOSTUNREACH|IO|NETDOWN|NETRESET|NETUNREACH|NOTCONN|REMOTEIO|STALE)"
_PASSING_CODES = {code for code, name in errno.errorcode.items() if re.fullmatch(_PASSING_NAMES, name)}
# The libraries cannot be imported to ask, so their exceptions are told by name.
_PASSING_KINDS = r"Connect|Timeout|Transport|Network|SSL|Offline|Unavailable|error_temp|EOFError"
_DENIED_KINDS = r"Credential|Authenticat|Forbidden|Gated|TokenRetrieval|RefreshError"
_MISSING_KINDS = r"NotFound|NoSuch"


class Unreachable(errors.UnknownError):
    """The source gave no answer, or one that may be different soon."""


class Silent(Unreachable):
    """The wait for it has been long already, so it is not tried again."""


class Changed(errors.DataLossError):
    """The source changed while it was being read."""


class CutShort(errors.DataLossError):
    """The connection ended in the middle of a file."""


def from_status(status: int, reason: str, action: str) -> errors.Error:
    """Return the error for an HTTP status. `action` completes "cannot ..."."""
    reason = f"the server answered {status} {reason}".rstrip()
    if status >= 500 or status in (408, 429):
        return Unreachable(f"cannot {action}: {reason}")
    code = {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 410: errno.ENOENT}.get(status, errno.EINVAL)
    return errors.from_os_error(OSError(code, reason), action)


def translated(error: BaseException, action: str) -> errors.Error:
    """Backends wrap any failure in FileNotFoundError or in EIO, so the innermost cause that says anything decides."""
    causes = [error]
    while causes[-1].__cause__ and len(causes) < _MOST_CAUSES:
        causes.append(causes[-1].__cause__)
    if any(type(cause).__name__ in ("ClientPayloadError", "IncompleteReadError") for cause in causes):
        return CutShort(f"cannot {action}: the connection ended before all of the file had come")
    for cause in reversed(causes):
        if meaning := _meaning(cause, action):
            return meaning
    if isinstance(error, ImportError | ValueError):
        kind = errors.UnimplementedError if isinstance(error, ImportError) else errors.InvalidArgumentError
        # The text of an error about a malformed URL may hold any part of it.
        reason = str(error) if re.match("Protocol not known|(Please )?[Ii]nstall", str(error)) else type(error).__name__
        return kind(f"cannot {action}: {scrubbed(reason)}")
    return errors.from_os_error(OSError(getattr(error, "errno", None), _reason(error)), action)


def _meaning(error: BaseException, action: str) -> errors.Error | None:
    kinds, text = " ".join(kind.__name__ for kind in type(error).__mro__), str(error)
    if isinstance(error, ImportError):
        return None
    if status := _status(error):
        return from_status(status, "", action)
    if re.search(_PASSING_KINDS, kinds) or isinstance(error, socket.gaierror):
        return (Silent if "Timeout" in kinds else Unreachable)(f"cannot {action}: {_reason(error)}")
    if getattr(error, "errno", None) in _PASSING_CODES:
        return Unreachable(f"cannot {action}: {_reason(error)}")
    if re.search(_MISSING_KINDS, kinds) or ("error_perm" in kinds and re.match("550.*(o such|ot found)", text)):
        return errors.from_os_error(OSError(errno.ENOENT, os.strerror(errno.ENOENT)), action)
    if isinstance(error, PermissionError) or text.startswith("Forbidden") or re.match("5(30|50) ", text):  # GCS and FTP
        return errors.from_os_error(OSError(errno.EACCES, os.strerror(errno.EACCES)), action)
    if re.search(_DENIED_KINDS, kinds):
        return errors.from_os_error(OSError(errno.EACCES, type(error).__name__), action)
    return None


def _status(error: BaseException) -> int | None:
    """Return the HTTP status where aiohttp, azure, httpx, requests, botocore or gcsfs keeps it."""
    response = getattr(error, "response", None)
    found = (
        getattr(error, "status", None)
        or getattr(error, "status_code", None)
        or getattr(response, "status_code", None)
        or (isinstance(response, dict) and response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        or getattr(error, "code", None)
    )
    return found if isinstance(found, int) and 400 <= found < 600 else None


def _reason(error: BaseException) -> str:
    return scrubbed(getattr(error, "strerror", None) or type(error).__name__)
