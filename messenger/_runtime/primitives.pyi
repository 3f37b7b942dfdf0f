from collections.abc import Callable
from typing import Any

class Clock:
    """Reads `function() + offset`. For `time.perf_counter` that takes no call into Python."""

    def __init__(self, function: Callable[[], float], offset: float = 0) -> None: ...
    def now(self) -> float: ...

class Slot:
    """One of a class's `__slots__`, found once. Raises AttributeError as `getattr` would."""

    def __init__(self, owner: type, name: str) -> None: ...
    def get(self, instance: object) -> Any: ...
