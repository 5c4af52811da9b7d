"""Files, and the layouts in which people save text and tables."""
