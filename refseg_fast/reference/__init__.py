"""The two papers in plain PyTorch: the oracle for the tests and the baseline for speed.

It shares no code with the rest of the package. Its classes have no constructors: `twin` gives each the layers
and the settings that it annotates. Padded words must hold finite values, and a sentence needs a real word.
"""

from refseg_fast.reference import ops
from refseg_fast.reference.binding import twin

__all__ = ["ops", "twin"]
