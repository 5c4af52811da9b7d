"""Intervals, charts and a run's HTML page."""
