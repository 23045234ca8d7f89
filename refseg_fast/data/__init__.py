"""Datasets, text, images and batching."""
