"""The encoder, its heads and its published weights."""
