"""Drop-in modules. Images are `[B,C,H,W]` in either memory format, and words `[B,T,C]`.

`word_mask` is `[B,T]`, True for a real word. `image_index` is `[E]` and names each expression's image, so
that what does not depend on the text runs once per image; without it, images and expressions pair up.
"""

from refseg_fast.nn.dual_path_fusion import DualPathFusion
from refseg_fast.nn.linguistic_context import LinguisticContext
from refseg_fast.nn.mask_decoder import MaskDecoder
from refseg_fast.nn.mutan_fusion import MutanFusion
from refseg_fast.nn.query_balance import QueryBalance
from refseg_fast.nn.query_generation import QueryGeneration

__all__ = [
    "DualPathFusion",
    "LinguisticContext",
    "MaskDecoder",
    "MutanFusion",
    "QueryBalance",
    "QueryGeneration",
]
