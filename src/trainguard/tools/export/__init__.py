"""`check_export`."""
