"""Scores for a model, or for masks that any model made."""

from refseg_fast.scoring.run import evaluate as evaluate
