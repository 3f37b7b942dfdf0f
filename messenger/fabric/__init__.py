"""What this host has, which of it may be used, and how it pairs with a peer's."""
