"""What users hold, and in `layer` the interface on which RPC and dispatch are built.

These classes are public, so what they offer each other begins with an underscore. Only this folder
may use such a member of another object.
"""
