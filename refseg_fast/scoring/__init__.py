"""Scores for a model, a function, or masks that any model made."""

from refseg_fast.scoring.comparison import compare as compare
from refseg_fast.scoring.run import evaluate as evaluate
from refseg_fast.scoring.samples import open_dataset as open_dataset
from refseg_fast.scoring.scorer import score as score
