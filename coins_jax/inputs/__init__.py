"""From records to token arrays."""
