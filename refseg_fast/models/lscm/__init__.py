"""Linguistic Structure guided Context Modeling (Hui et al., ECCV 2020)."""
