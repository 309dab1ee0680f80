"""Running a new Session on a made-up input, so that no request pays for its first run."""

from __future__ import annotations

from collections.abc import Callable as Function
from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np

from mmrt.errors import DataLossError, FailedPreconditionError
from mmrt.executor._executor import IS_TRIAL, Callable, Feed
from mmrt.runtime.model import Model, Request

_OPEN_SIZES = 32, 8, 2  # for each open size but the batch: the first with which an input is not too large
_MOST_ELEMENTS = 1 << 20
_MOST_CALLS = 4


def warm(model: Model, earlier: Iterable[Request], *, lacks_a_file: bool) -> None:
    """Run the callables that `model` has, and the `earlier` requests of the version before it, or else its usual ones.

    A call that would change a variable, a table or a random stream is left out. The model may refuse a made-up input,
    so a failure is raised only if it shows damage, or that a file which was not there is needed.
    """
    fatal = (DataLossError, FailedPreconditionError) if lacks_a_file else (DataLossError,)
    made = {request: call for call, request in model.callables().items()}

    def ran_any(requests: Iterable[Request]) -> bool:
        distinct = list(dict.fromkeys(requests))[:_MOST_CALLS]
        ran = [_ran(model, request, made.get(request), fatal) for request in distinct]
        return any(ran)

    token = IS_TRIAL.set(True)
    try:
        if not ran_any([*made, *earlier]):
            ran_any(model.usual_requests())
    finally:
        IS_TRIAL.reset(token)


def _ran(model: Model, request: Request, call: Callable | None, fatal: tuple[type[Exception], ...]) -> bool:
    for fill in (np.ones, np.zeros):
        try:
            if model.has_effects(request):
                return False
            call = call or model.spare_callable(request)
            call(*[_made_up(feed, fill) for feed in call.feeds])
            return True
        except fatal:
            raise
        except Exception:
            model.counts.clear()  # it is no error of the service's
    return False


def _made_up(feed: Feed, fill: Function[..., Any]) -> Any:
    for open_size in _OPEN_SIZES:
        sizes = [size if size >= 0 else open_size if axis else 1 for axis, size in enumerate(feed.shape or ())]
        if prod(sizes) <= _MOST_ELEMENTS:
            break
    return np.full(sizes, b"", object) if feed.dtype is None else fill(sizes, feed.dtype)
