"""The wire protocol, with no I/O and no clock. Not public: see docs/wire-protocol.md."""
