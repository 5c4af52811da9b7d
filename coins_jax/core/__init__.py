"""What every system shares: mesh, trainer, checkpoints, stages, weights and tables."""
