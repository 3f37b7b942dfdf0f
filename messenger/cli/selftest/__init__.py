"""`selftest`, and the part of `serve` that answers it. docs/selftest.md says what it checks.

`command` runs a `suite` of `checks`, each as a `trial` on one `rail`, and fills in a `report`.
A trial makes `requests` of the `server`. The other modules serve both ends.
"""
