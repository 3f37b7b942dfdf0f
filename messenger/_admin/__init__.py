"""The status socket: its server, its client and its directory."""
