"""From records to arrays of word pieces and events."""
