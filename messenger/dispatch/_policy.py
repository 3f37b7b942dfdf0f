"""How each kind of peer is treated."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import final

from .._api.layer import Selector, parse_rails
from .._errors import ConfigError


@final
@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    """How to treat one kind of peer."""

    lossy: bool = False
    """Forget the peer and its queue when its connection ends, instead of resuming."""
    max_queued: int = 64 << 20
    """Bytes on each lane that the peer has not yet taken, beyond which `send` waits."""
    rails: str | Sequence[str] | None = None
    """Selectors that narrow the messenger's `rails`, whichever end dials."""

    def __post_init__(self) -> None:
        if not isinstance(self.max_queued, int) or self.max_queued < 1:
            raise ConfigError(f"max_queued is a number of bytes above 0, not {self.max_queued!r}")
        if not isinstance(self.rails, str | list | tuple | None):
            raise ConfigError(f"rails takes selectors, such as 'vlan=100', not {self.rails!r}")
        parse_rails(self.rails or ())


LOSSLESS, LOSSY = Policy(), Policy(lossy=True)


class Policies:
    """One dispatcher's, by a peer's kind: its name up to the first dot."""

    def __init__(self, by_kind: Mapping[str, Policy]) -> None:
        self._by_kind = dict(by_kind)
        if not all(isinstance(each, Policy) for each in self._by_kind.values()):
            raise ConfigError(
                'policies maps kinds to policies, as in {"client": Policy(lossy=True)}'
            )
        self.rails = {kind: parse_rails(each.rails) for kind, each in by_kind.items() if each.rails}

    def of(self, name: str, default: Policy) -> Policy:
        return self._by_kind.get(_kind_of(name), default)

    def rails_for(self, name: str) -> tuple[Selector, ...]:
        return self.rails.get(_kind_of(name), ())


def _kind_of(name: str) -> str:
    return name.partition(".")[0]
