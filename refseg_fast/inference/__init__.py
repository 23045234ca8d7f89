"""From a trained model to masks. `predict` and `evaluate` both go through here."""
