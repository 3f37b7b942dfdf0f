"""Reads the reports of `messenger selftest`."""

QUICK = ["--max-size", "1MiB", "--seconds", "0"]
ALL_PASS = dict.fromkeys(["messages", "zero_copy", "write", "read", "drain"], "passed")


def checks(part):
    """Those of a report, or of one of its rails, by name."""
    return {check["name"]: check for check in part["checks"]}


def statuses(part):
    return {name: check["status"] for name, check in checks(part).items()}


def rails(report, transport):
    """By device, or on TCP by netdev."""
    found = (each for each in report["rails"] if each["rail"]["transport"] == transport)
    return {each["rail"]["device"] or each["rail"]["netdev"]: each for each in found}


def failures(report):
    found = (check for part in (report, *report["rails"]) for check in part["checks"])
    return [check for check in found if check["status"] == "failed"]


def zero_copy(rail, name="zero_copy"):
    return {rate["zero_copy"] for rate in checks(rail)[name]["rates"].values()}


def payload(rail, way):
    return sum(check[way] for check in rail["checks"])
