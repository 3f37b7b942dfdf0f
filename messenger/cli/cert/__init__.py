"""`messenger cert`: a small certificate authority, kept in one directory."""
