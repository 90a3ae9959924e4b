"""From a checkpoint to all that a running model needs."""
