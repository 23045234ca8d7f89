from dataclasses import dataclass

from refseg_fast.errors import InputError
from refseg_fast.settings import require_at_least, require_at_most


@dataclass(kw_only=True)
class AdditionsConfig:
    """Parts that neither paper has.

    Attributes:
        similarity: The head also sees how well each patch matches the phrase, by SigLIP's image tower.
            It needs SigLIP as text.encoder.
        refine: Up to 3 rounds that refine the mask, by comparing every cell with the object found so far.
        channels: The width of the refining stages.
        presence: A small head judges whether the phrase names anything, and empties the mask if not.
        edges: At the image's own size, the mask's edges are moved to those of its colours.
    """

    similarity: bool = False
    refine: int = 0
    channels: int = 32
    presence: bool = False
    edges: bool = False

    def __post_init__(self) -> None:
        require_at_least(0, self, "additions.", "refine")
        # Each round takes a share of the loss, and the last needs some left.
        require_at_most(3, self, "additions.", "refine")
        require_at_least(1, self, "additions.", "channels")
        if self.presence and not self.refine:
            raise InputError("additions.presence needs additions.refine: pass --additions.presence false too")

    @property
    def is_used(self) -> bool:
        return self.similarity or self.refine > 0
