"""Options that mean the same in every command."""

from __future__ import annotations

import click

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
rails = click.option(
    "--rail",
    "rails",
    multiple=True,
    metavar="SELECTOR",
    help="A rail to use, such as vlan=100,roce=2 or mlx5_0:1. Repeat it for more.",
)
rdma = click.option(
    "--rdma",
    type=click.Choice(["prefer", "require", "off"], case_sensitive=False),
    default="prefer",
    show_default=True,
    help="Whether to use RDMA.",
)
