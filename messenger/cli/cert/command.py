"""`cert init`, `cert issue` and `cert revoke`."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import click

from ..._log import log
from ..output import print_wrapped
from .authority import check_issuable, create_authority, open_authority
from .signing import now

_directory = click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
_names = click.argument("names", metavar="NAME...", nargs=-1, required=True)


def _days(default: int) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        "--days",
        type=click.IntRange(1, 36500),
        default=default,
        metavar="N",
        show_default=True,
        help="How long it is valid.",
    )


@click.group()
def cert() -> None:
    """Make the certificates that prove messengers' names.

    \b
      messenger cert init pki
      messenger cert issue pki osd.0 osd.1 client.admin
      messenger cert revoke pki osd.1
    """


@cert.command()
@_directory
@_days(3650)
def init(directory: Path, days: int) -> None:
    """Make an authority: DIR/ca.crt, ca.key and ca.crl.

    Every host needs ca.crt and ca.crl, the list of revoked certificates. Keep ca.key here: whoever
    reads it can take any name. An existing authority is never overwritten.
    """
    signer = create_authority(directory, timedelta(days))
    print_wrapped(f"Made an authority in {directory}, valid until {signer.expiry:%Y-%m-%d}.")
    print_wrapped("Every host needs ca.crt and ca.crl. Keep ca.key private, and back it up.")


@cert.command()
@_directory
@_names
@_days(365)
def issue(directory: Path, names: tuple[str, ...], days: int) -> None:
    """Make or renew DIR/NAME.crt and DIR/NAME.key.

    NAME is the name that a messenger goes by, such as osd.0. A renewal makes a new key too, and the
    former certificate stays valid until it expires or NAME is revoked.
    """
    for name in names:
        check_issuable(name)
    with open_authority(directory) as authority:
        wanted = now() + timedelta(days)
        expiry = min(wanted, authority.expiry)
        for name in dict.fromkeys(names):
            authority.issue(name, expiry)
            print_wrapped(f"Wrote {directory / name}.crt and .key, valid until {expiry:%Y-%m-%d}.")
    if expiry < wanted:
        log.warning(
            "that is less than %d days, because the authority expires then. Before it does, move"
            " to a new one from `messenger cert init`.",
            days,
        )


@cert.command()
@_directory
@_names
def revoke(directory: Path, names: tuple[str, ...]) -> None:
    """Add every certificate of NAME to DIR/ca.crl.

    That includes those that a renewal replaced. It takes effect on each host once its crl_file has
    the new list. NAME can then be issued again.
    """
    with open_authority(directory) as authority:
        counts = authority.revoke(names)
    for name, count in counts.items():
        if count:
            print_wrapped(f"Revoked {count} certificate{'s' * (count > 1)} of {name}.")
        else:
            print_wrapped(f"Every certificate of {name} was revoked already.")
    print_wrapped(f"Copy {directory / 'ca.crl'} to every host's crl_file.")
