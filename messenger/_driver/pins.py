"""The lasting registrations of a region."""

from __future__ import annotations

import math
from weakref import WeakKeyDictionary

import trio

from .._log import log
from .._runtime.runtime import Runtime
from ..transports.link import Domain, LinkError, Pin, Span

_QUICK_TO_PIN = 16 << 20  # about a millisecond's work
_RETRY = 1.0  # other memory may have been unpinned by then


class PinTable:
    """One pin of a whole region for each device that has windows, whatever the peers and rails.

    A region's buffer has its table as `__pins__`, so that any view of it leads here.
    """

    def __init__(self) -> None:
        self.users: set[object] = set()
        """The sends, receives, shares and transfers that keep the region from closing."""
        self._span: Span | None = None
        self._pins: WeakKeyDictionary[Domain, Pin] = WeakKeyDictionary()
        self._refused: WeakKeyDictionary[Domain, float] = WeakKeyDictionary()  # until when
        self._pinning: dict[Domain, trio.Event] = {}
        self._is_orphan = False
        self._old_users: set[object] = set()  # if any, the pins are of pages that were discarded

    def reset(self, span: Span | None) -> None:
        """Unpin it, and pin that from now on."""
        self._span = span
        self._refused.clear()
        pins = list(self._pins.values())  # not `popitem`: in a finalizer, `len` counts dead keys
        self._pins.clear()
        for pin in pins:
            pin.close()
        self._old_users.clear()

    def renew(self, span: Span) -> None:
        """As `reset`, but the pins stay, for no new block, until those who use it now have left."""
        if not self.users or not self._pins:
            self.reset(span)
        elif not self._old_users:
            self._span, self._old_users = span, self.users.copy()

    def close_when_unused(self) -> None:
        self._is_orphan = True
        if not self.users:
            self.reset(None)

    def leave(self, user: object) -> None:
        """It may be repeated, and allocates only to unpin: it ends calls that ran out of memory."""
        self.users.discard(user)
        if self._old_users and self._old_users.isdisjoint(self.users):
            self.reset(self._span)
        if self._is_orphan:
            self.close_when_unused()

    def get(self, domain: Domain) -> Pin | None:
        return None if self._old_users else self._pins.get(domain)

    def is_pinning(self, domain: Domain) -> bool:
        return domain in self._pinning

    def start(self, domain: Domain, runtime: Runtime) -> None:
        """Pin it there, if it needs that: at once if it is small, or else in a thread."""
        if (span := self._span) is None or not span.size or domain in self._pins or self._old_users:
            return
        if domain in self._pinning or trio.current_time() < self._refused.get(domain, -math.inf):
            return
        if span.size > _QUICK_TO_PIN:
            runtime.start_soon(self._pin_in_thread, domain, span, runtime, done := trio.Event())
            self._pinning[domain] = done
            return
        try:
            self._pins[domain] = domain.pin(span)
        except LinkError as error:
            self._on_refused(domain, span, error, runtime)

    async def wait(self) -> None:
        """Until no thread is pinning it."""
        while self._pinning:
            await next(iter(self._pinning.values())).wait()

    async def _pin_in_thread(
        self, domain: Domain, span: Span, runtime: Runtime, done: trio.Event
    ) -> None:
        try:
            pin = await domain.pin_in_thread(span)
            if self._span is span:
                self._pins[domain] = pin
            else:
                pin.close()
        except LinkError as error:
            self._on_refused(domain, span, error, runtime)
        except (MemoryError, RuntimeError):  # no thread could start. The next use tries again
            pass
        finally:
            del self._pinning[domain]
            done.set()

    def _on_refused(self, domain: Domain, span: Span, error: LinkError, runtime: Runtime) -> None:
        if self._span is span and error.reason.code != "link_closed":
            if domain not in self._refused:
                level = runtime.repeats.level(("pin", error.reason.code))
                text = "%s: a region of %d bytes is not kept pinned, so it moves more slowly: %s"
                log.log(level, text, runtime.name, span.size, error.reason)
            may_pass = error.reason.code in ("memlock", "registered_limit")
            self._refused[domain] = trio.current_time() + (_RETRY if may_pass else math.inf)


def pins_of(view: memoryview | None) -> PinTable | None:
    """The table of the region that it lies in, if it was made from one."""
    return None if view is None else getattr(view.obj, "__pins__", None)
