"""A run's stages in order, its report and its exports."""
