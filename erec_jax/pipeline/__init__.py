"""A run's stages in order, its trained model, its report and its exports."""
