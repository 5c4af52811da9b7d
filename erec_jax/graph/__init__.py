"""Event graphs and their embeddings."""
