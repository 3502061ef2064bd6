"""torch's private names, temporary patches, and the walker of nested containers."""
