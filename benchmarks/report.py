"""Rows of results, printed as Markdown."""

from dataclasses import dataclass


@dataclass
class Row:
    work: str
    ours: str
    against: str = ""
    result: str = ""
    target: str = ""
    met: bool | None = None


def ratio(work, ours, against, theirs, unit, target=None, *, lower_is_better=False):
    """How many times better we did. `target` is the least that is wanted."""
    value = theirs / ours if lower_is_better else ours / theirs
    digits = 1 if min(ours, theirs) < 100 else 0
    return Row(
        work,
        f"{ours:,.{digits}f} {unit}",
        f"{against}: {theirs:,.{digits}f}",
        f"{value:.2f}x",
        f"{target:g}x" if target else "",
        value >= target if target else None,
    )


def bounded(work, ours, unit, most, against=""):
    return Row(work, f"{ours:,.2f} {unit}", against, target=f"at most {most:g}", met=ours <= most)


def show(title, rows):
    print(
        f"\n### {title}\n\n| Work | messenger | Against | Ratio | Target |\n|---|--:|---|--:|---|"
    )
    for row in rows:
        verdict = {None: "", True: ", met", False: ", **missed**"}[row.met]
        print(
            f"| {row.work} | {row.ours} | {row.against} | {row.result} | {row.target}{verdict} |",
            flush=True,
        )
