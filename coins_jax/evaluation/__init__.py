"""Scores of texts, models and rules, and human studies."""
