"""The papers' equations as literal eager PyTorch: the oracle for the tests and the baseline for speed."""
