"""Scores for a model, or for masks that any model made."""
