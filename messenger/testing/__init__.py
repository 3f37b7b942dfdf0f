"""Run real messengers on a simulated fabric, in virtual time. See docs/testing.md.

`messenger.testing.strategies` and `messenger.testing.stateful` are for hypothesis, and need the
`testing` extra.
"""

from ._card import Card
from ._determinism import check_determinism
from ._fabric import Fabric
from ._faults import Fault
from ._host import Host
from ._supervisor import Stuck

__all__ = ["Card", "Fabric", "Fault", "Host", "Stuck", "check_determinism"]
