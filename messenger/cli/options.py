"""Options that mean the same in every command.

A command that connects is written like this:

    @click.command()
    @options.connecting
    def hello(flags: options.Flags) -> None:
        async def main() -> None:
            async with flags.open("hello") as messenger:
                ...

        running.run(main)
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, fields
from typing import Any

import click

from .._api.connection import check_name
from .._api.messenger import Messenger, open_here
from .._config.settings import CERTIFICATE_FILES, Settings
from .._config.sources import load
from .identity import certified_name


def parsed(parse: Callable[[str], object]) -> Callable[[str], object]:
    """The type of an option that one of the parsers of settings reads."""

    def convert(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise click.BadParameter("\n" + click.wrap_text(f"{text!r} {error}.")) from None

    return convert


def _remember_json(context: click.Context, _: click.Parameter, value: bool) -> bool:
    context.meta["json"] = value  # so that a failure is reported as JSON too
    return value


as_json = click.option(
    "--json", "as_json", is_flag=True, callback=_remember_json, help="Print JSON."
)
rails = click.option(
    "--rail",
    "rails",
    multiple=True,
    metavar="SELECTOR",
    help="A rail to use, such as vlan=100,roce=2 or mlx5_0:1. Repeat it for more.",
)
config = click.option(
    "--config", metavar="FILE", help="A TOML file of settings.  [default: $MESSENGER_CONFIG]"
)
_CONNECTING = [
    click.option(
        "--name",
        help="Our own name, which peers see and which picks the tables of --config.  "
        "[default: the certificate's, or else the command's, or for serve the host's]",
    ),
    rails,
    click.option(
        "--rdma",
        type=click.Choice(["prefer", "require", "off"], case_sensitive=False),
        help="Whether to use RDMA.  [default: prefer]",
    ),
    click.option(
        "--secret-file",
        "secret_files",
        multiple=True,
        metavar="FILE",
        help="The shared secret, from `messenger keygen`. Repeat it during a rotation.",
    ),
    click.option(
        "--certificate-file", metavar="FILE", help="Our certificate, from `messenger cert issue`."
    ),
    click.option("--key-file", metavar="FILE", help="That certificate's private key."),
    click.option("--ca-file", metavar="FILE", help="The authorities that we trust."),
    click.option("--crl-file", metavar="FILE", help="Their lists of revoked certificates."),
    click.option(
        "--insecure", is_flag=True, help="Go beyond loopback with no secret or certificate."
    ),
    click.option("--no-encrypt", is_flag=True, help="Authenticate, but send payload in the clear."),
    config,
]


@dataclass(frozen=True, slots=True)
class Flags:
    """The connecting flags. One that was not given leaves the variables and the file in force."""

    name: str | None
    rails: tuple[str, ...]
    rdma: str | None
    secret_files: tuple[str, ...]
    certificate_file: str | None
    key_file: str | None
    ca_file: str | None
    crl_file: str | None
    insecure: bool
    no_encrypt: bool
    config: str | None

    def resolve(self, default_name: str, **options: object) -> tuple[str, Settings]:
        """The name to go by, and the settings.

        A name from a certificate picks no table, since the tables may pick the certificate.
        """
        given = {
            **{key: getattr(self, key) for key in CERTIFICATE_FILES},
            "rails": self.rails or None,
            "rdma": self.rdma,
            "secret_file": self.secret_files or None,
            "insecure": self.insecure or None,
            "encrypt": False if self.no_encrypt else None,
        }
        name = default_name if self.name is None else self.name
        check_name(name, "a messenger")
        settings = load(name, self.config, given | options).settings
        return certified_name(name, settings) if self.name is None else name, settings

    def open(self, default_name: str) -> AbstractAsyncContextManager[Messenger]:
        """A messenger that only dials, even if the file gives daemons an address to listen on."""
        return open_here(*self.resolve(default_name, listen=None))

    def arguments(self) -> list[str]:
        """The same flags, for another process."""
        values = [("rail", each) for each in self.rails]
        values += [("secret-file", each) for each in self.secret_files]
        for key in "name", "rdma", *CERTIFICATE_FILES, "config":
            if (value := getattr(self, key)) is not None:
                values.append((key.replace("_", "-"), value))
        switches = ["--insecure"] * self.insecure + ["--no-encrypt"] * self.no_encrypt
        return [f"--{flag}={value}" for flag, value in values] + switches


def connecting(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the connecting flags, gathered into its parameter `flags`."""

    @functools.wraps(command)
    def gathered(*args: Any, **given: Any) -> None:
        flags = Flags(**{field.name: given.pop(field.name) for field in fields(Flags)})
        command(*args, flags=flags, **given)

    decorated: Callable[..., None] = gathered
    for option in reversed(_CONNECTING):
        decorated = option(decorated)
    return decorated
