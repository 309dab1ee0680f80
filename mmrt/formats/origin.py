"""What a pickled package, tensor or Session calls to open its file again. Pickles name this module."""

from __future__ import annotations

from typing import Any

from mmrt.errors import FailedPreconditionError
from mmrt.formats import open_expecting
from mmrt.storage.package import Package


def reopen(location: str, options: tuple[Any, ...], identity: str) -> Package:
    package = open_expecting(location, identity, *options)
    if package.origin.identity != identity:
        package.close()
        from mmrt.staging.urls import without_secrets

        raise FailedPreconditionError(f"{without_secrets(location)} has changed since this reference to it was pickled")
    return package
