"""Questions and causal pairs: from files to plain records, and their splits."""
