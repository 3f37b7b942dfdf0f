"""The range of latency and of slow event loops over which failover is tested."""

import inspect
from dataclasses import dataclass

import pytest

from messenger.testing import Fabric

from .support import run_watched


@dataclass(frozen=True)
class Conditions:
    latency: float = 50e-6
    jitter: float = 0.0
    passes: tuple = (0, 0)
    """How long a pass of the event loop takes at hosts a and b."""

    @property
    def turn(self):
        """About the longest that a question and its answer take."""
        return 2 * (self.latency + self.jitter + sum(self.passes))

    def fabric(self, seed=0, **options):
        fabric = Fabric(seed, latency=self.latency, jitter=self.jitter, **options)
        for name, seconds in zip("ab", self.passes, strict=True):
            fabric.host(name).slow(seconds)
        return fabric


CONDITIONS = {
    "rack": Conditions(),
    "campus": Conditions(0.0005, 0.002),
    "region": Conditions(0.01, 0.005),
    "ocean": Conditions(0.05, 0.05),
    "busy dialler": Conditions(jitter=0.001, passes=(0.03, 0)),
    "busy listener": Conditions(jitter=0.001, passes=(0, 0.03)),
    "all at once": Conditions(0.01, 0.01, (0.011, 0.05)),
}


def in_each_condition(**options):
    """As `simulated`. The test is given the fabric, and then the conditions' `turn`."""

    def decorate(test):
        def run(conditions, **fixtures):
            fabric = CONDITIONS[conditions].fabric(**options)
            run_watched(fabric, test, CONDITIONS[conditions].turn, **fixtures)

        first, _, *rest = inspect.signature(test).parameters.values()
        run.__signature__ = inspect.Signature([first.replace(name="conditions"), *rest])
        run.__name__ = test.__name__
        return pytest.mark.parametrize("conditions", CONDITIONS)(run)

    return decorate
