"""Origin: where a package came from, which is all that a pickle of it, of a tensor or of a Session holds."""

from __future__ import annotations

from typing import Any

import xxhash

from mmrt.errors import FailedPreconditionError
from mmrt.storage.package import Package


class Origin:
    """Unpickles as the package, opened again. `options` are those of `mmrt.open`, in order."""

    __slots__ = ("identity", "location", "options")

    def __init__(self, location: str, options: tuple[Any, ...], identity: str) -> None:
        self.location, self.options, self.identity = location, options, identity

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (self.location, self.options, self.identity)


def identity_of(package: Package) -> str:
    """Return its content id, or else the size and modification time that its files had when they were opened."""
    if (content_id := package.content_id) is not None:
        return content_id
    return xxhash.xxh3_128_hexdigest(
        b" ".join([b"%d:%d" % (file.nbytes, file.root.modified) for file in package.files])
    )


def reopen(location: str, options: tuple[Any, ...], identity: str) -> Package:
    from mmrt.formats import open_expecting

    package = open_expecting(location, identity, *options)
    if package.origin.identity != identity:
        package.close()
        from mmrt.staging.urls import without_secrets

        raise FailedPreconditionError(f"{without_secrets(location)} has changed since this reference to it was pickled")
    return package
