"""Run real messengers on a simulated fabric, in virtual time. See docs/testing.md.

`messenger.testing.strategies` has strategies for hypothesis, and needs the `testing` extra.
"""

from ._card import Card
from ._fabric import Fabric, Fault
from ._host import Host

__all__ = ["Card", "Fabric", "Fault", "Host"]
