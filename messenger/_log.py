"""The library's logger."""

import logging

log = logging.getLogger("messenger")


class Repeats:
    """Demotes a warning that was given lately, so that a crowd of peers cannot flood the log."""

    def __init__(self) -> None:
        self._seen: dict[object, None] = {}

    def level(self, key: object) -> int:
        if key in self._seen:
            return logging.INFO
        self._seen[key] = None
        if len(self._seen) > 256:
            del self._seen[next(iter(self._seen))]
        return logging.WARNING
