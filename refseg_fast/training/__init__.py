"""Training: its configuration, its loop and its run folder."""
