"""What a bug report needs to know of one end: versions, cards, counters and settings."""

from __future__ import annotations

import importlib.metadata
import platform
import re
import resource
from collections.abc import Iterable, Set
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import trio
from msgspec import Meta, Struct

from ..._api.connection import Connection
from ..._api.inspection import settings_of
from ..._api.messenger import Messenger
from ..._config.settings import Settings
from ...fabric import verbs
from ...protocols.endpoint import Endpoint

_SYSFS = Path("/sys")
# By name, so that a setting which is added later cannot bring a secret into a report.
_SETTINGS = (
    *("rdma", "fallback", "encrypt", "window", "max_message_size", "max_registered"),
    *("relaxed_ordering", "rail_timeout", "spin"),
)
_CARD_FILES = {
    "driver_version": "device/driver/module/version",
    "driver_checksum": "device/driver/module/srcversion",
    "pci_vendor": "device/vendor",
    "pci_device": "device/device",
    "pci_speed": "device/current_link_speed",
    "pci_width": "device/current_link_width",
    "numa_node": "device/numa_node",
}
_DEVICE_FILES = {"firmware": "fw_ver", "model": "hca_type", "board": "board_id"}
_DEVICE_FILES |= {"description": "node_desc"}
_PORT_FILES = {name: name for name in ("rate", "state", "phys_state", "link_layer")}
_NETDEV_FILES = {name: name for name in ("speed", "mtu", "operstate")}


class HostFacts(Struct):
    name: str
    hostname: str
    software: dict[str, str]
    modules: dict[str, str]
    """The kernel's RDMA modules. One with no version of its own has the kernel's."""
    memlock: int | None
    settings: dict[str, bool | int | Annotated[float, Meta(ge=0, le=1e9)] | str]
    devices: dict[str, dict[str, str]]
    ports: dict[str, dict[str, str]]
    netdevs: dict[str, dict[str, str]]
    speeds: dict[str, Annotated[int, Meta(gt=0)]]
    """In bits a second, of the ports and netdevs that tell."""
    counters: dict[str, dict[str, int]]
    """The kernel's and the cards' own, of those that the connection has tried."""

    def speed_of(self, end: Endpoint) -> int | None:
        """On Ethernet the netdev knows best, since a port's rate is rounded to InfiniBand's."""
        port = self.speeds.get(f"{end.device}:{end.port}") if end.on_port else None
        return port if end.kind == "ib" else self.speeds.get(end.netdev or "", port)

    def counted_since(self, earlier: HostFacts) -> dict[str, dict[str, int]]:
        return {
            card: {name: n - then[name] for name, n in now.items() if n != then.get(name, n)}
            for card, now in self.counters.items()
            if (then := earlier.counters.get(card))
        }


async def describe_host(messenger: Messenger, connection: Connection) -> HostFacts:
    rails = connection.statistics().rails
    used = {f"{rail.device}:{rail.port}" for rail in rails} | {rail.netdev for rail in rails}
    return await read_host(messenger.name, settings_of(messenger), used)


async def read_host(name: str, settings: Settings, used: Set[str | None]) -> HostFacts:
    """Some of these files are firmware commands, which may hang."""
    return await trio.to_thread.run_sync(_read_host, name, settings, used, abandon_on_cancel=True)


def _read_host(name: str, settings: Settings, used: Set[str | None]) -> HostFacts:
    devices = sorted(_rdma_sysfs(settings).glob("class/infiniband/*"))
    ports = {f"{each.name}:{port.name}": port for each in devices for port in each.glob("ports/*")}
    netdevs = {each.name: each for each in _SYSFS.glob("class/net/*") if each.name in used}
    speeds = {name: _speed(port / "rate", 1e9) for name, port in ports.items()}
    speeds |= {name: _speed(netdev / "speed", 1e6) for name, netdev in netdevs.items()}
    counters = {name: port.glob("*counters/*") for name, port in ports.items() if name in used}
    counters |= {name: netdev.glob("statistics/*") for name, netdev in netdevs.items()}
    memlock, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return HostFacts(
        name=name,
        hostname=platform.node(),
        software=_software(),
        modules={
            module.name: _read(module / "version") or platform.release()
            for module in sorted(_SYSFS.glob("module/ib_core/holders/*"))
        },
        memlock=None if memlock == resource.RLIM_INFINITY else memlock,
        settings={key: getattr(settings, key) for key in _SETTINGS}
        | {
            "rails": "; ".join(map(str, settings.rails)),
            "has_secret": bool(settings.secret),
            "has_certificate": settings.certificate_file is not None,
        },
        devices={each.name: _card(each, _DEVICE_FILES) for each in devices},
        ports={name: _files(port, _PORT_FILES) for name, port in ports.items()},
        netdevs={name: _card(netdev, _NETDEV_FILES) for name, netdev in netdevs.items()},
        speeds={name: speed for name, speed in speeds.items() if speed},
        counters={name: _numbers(files) for name, files in counters.items()},
    )


def _rdma_sysfs(settings: Settings) -> Path:
    if settings.rdma != "off":
        with suppress(verbs.VerbsError):
            verbs.device_names()
            return verbs.sysfs()
    return _SYSFS


def _software() -> dict[str, str]:
    found = {
        "messenger": importlib.metadata.version("trio-messenger"),
        "python": platform.python_version(),
        "trio": trio.__version__,
        "kernel": platform.release(),
        "machine": platform.machine(),
    }
    with suppress(OSError):
        found["system"] = platform.freedesktop_os_release()["PRETTY_NAME"]
    # The last but one of its numbers is rdma-core's release.
    if library := re.search(r"libibverbs\.so\.([\d.]+)", _read(Path("/proc/self/maps"))):
        found["libibverbs"] = library[1]
    return found


def _card(folder: Path, files: dict[str, str]) -> dict[str, str]:
    facts = _files(folder, files | _CARD_FILES)
    if (driver := folder / "device/driver").exists():
        facts["driver"] = driver.resolve().name
    return facts


def _files(folder: Path, files: dict[str, str]) -> dict[str, str]:
    return {key: text for key, file in files.items() if (text := _read(folder / file))}


def _numbers(files: Iterable[Path]) -> dict[str, int]:
    return {file.name: int(text) for file in files if (text := _read(file)).isdecimal()}


def _speed(file: Path, unit: float) -> int:
    """A netdev that does not know its speed says -1."""
    number = re.match(r"\d+(\.\d+)?", _read(file))
    return round(float(number[0]) * unit) if number else 0


def _read(file: Path) -> str:
    """Which files there are, and which can be read, depends on the driver and the link's state."""
    try:
        return file.read_bytes().decode(errors="replace").strip()
    except OSError:
        return ""
