"""History: what a Live remembers of its versions. It is replaced whole, so it is never seen half changed."""

from __future__ import annotations

import weakref
from datetime import datetime, timezone
from typing import Any, NamedTuple

from mmrt.serving.retained import RetainedFiles
from mmrt.serving.versions import Loaded, Version


class Previous(NamedTuple):
    version: Version
    kept: RetainedFiles


class History(NamedTuple):
    previous: Previous | None = None
    retired: tuple[weakref.ref[Loaded], ...] = ()  # which requests may still hold
    highest: int = 0  # of the versions' numbers
    since: str = ""  # when the live version went live
    rolled_back: bool = False

    def after(self, old: Loaded | None, new: Loaded, *, rolled_back: bool) -> History:
        is_new = old is None or old.version.number != new.version.number
        return History(
            Previous(old.version, RetainedFiles(old.package)) if old and is_new else self.previous,
            self._retiring(old),
            max(self.highest, new.version.number),
            now() if is_new else self.since,
            rolled_back,
        )

    def ended(self, last: Loaded | None) -> History:
        return self._replace(previous=None, retired=self._retiring(last))

    def report(self, live: Loaded | None) -> dict[str, Any]:
        return {
            "live": live
            and _record(live.version) | {"since": self.since, "pins": live.pins, "guard": live.guard.state},
            "previous": self.previous and _record(self.previous.version),
            "rolled_back": self.rolled_back,
            "old_pins": sum(each.pins for each in self._lingering()),
        }

    def _retiring(self, old: Loaded | None) -> tuple[weakref.ref[Loaded], ...]:
        return tuple(weakref.ref(each) for each in (*self._lingering(), old) if each is not None)

    def _lingering(self) -> list[Loaded]:
        return [each for reference in self.retired if (each := reference()) is not None]


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


def _record(version: Version) -> dict[str, Any]:
    return version._asdict() | {"metadata": dict(version.metadata)}
