"""Which paths of a connection are tried, joined, replaced and drained, with no I/O and no clock.

These names are its whole interface. Nothing outside this folder imports the modules in it.
"""

from .actions import (
    AbortAttempt,
    AcceptLink,
    Action,
    AddRail,
    AnswerProbe,
    DrainRail,
    DropRail,
    EndConnection,
    PingRails,
    Redial,
    SendControl,
    StartProbe,
)
from .machine import UNKNOWN_CONNECTION, PathMachine, Role
from .memory import PathMemory
from .path import DIALLED, Distance, Path, first_choices
from .peer import Contact
from .ranked import PathList
from .retry import SHORTAGES
from .table import PathEntry

__all__ = [
    "DIALLED",
    "SHORTAGES",
    "UNKNOWN_CONNECTION",
    "AbortAttempt",
    "AcceptLink",
    "Action",
    "AddRail",
    "AnswerProbe",
    "Contact",
    "Distance",
    "DrainRail",
    "DropRail",
    "EndConnection",
    "Path",
    "PathEntry",
    "PathList",
    "PathMachine",
    "PathMemory",
    "PingRails",
    "Redial",
    "Role",
    "SendControl",
    "StartProbe",
    "first_choices",
]
