import importlib.util

# Triton is published for Linux only.
collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]
