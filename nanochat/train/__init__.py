"""The training loop, its optimizer, schedules, checkpoints and metrics."""
