"""EREC: BERT with a stream of event-graph embeddings, for causal choice and story endings."""
