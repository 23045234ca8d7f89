from typing import Any

from torch import Tensor, nn

from refseg_fast import ops
from refseg_fast.nn.casts import cast_together
from refseg_fast.nn.conv_block import ConvBlock
from refseg_fast.nn.layers import call
from refseg_fast.nn.layout import per_expression, without_padding
from refseg_fast.ops.inputs import follow_autocast


class QueryGeneration(nn.Module):
    """VLT Eq. 1-3: reads the sentence in `num_queries` ways, each guided by the image.

    Args:
        channels: the width of the image features and the queries.
        grid_size: the image features' height and width, or one number for both.
        word_channels: the width of the words, if that is not `channels`.

    Examples:
        >>> from refseg_fast.nn import QueryGeneration
        >>> generation = QueryGeneration(channels=64, grid_size=13, word_channels=32)
        >>> generation(torch.randn(2, 64, 13, 13), torch.randn(2, 5, 32)).shape
        torch.Size([2, 16, 64])
    """

    def __init__(
        self,
        channels: int,
        grid_size: int | tuple[int, int],
        num_queries: int = 16,
        word_channels: int | None = None,
    ) -> None:
        super().__init__()
        height, width = (grid_size, grid_size) if isinstance(grid_size, int) else grid_size
        self.vision_shape = (channels, height, width)
        self.maps = nn.Sequential(
            ConvBlock(channels, channels), ConvBlock(channels, channels), nn.Conv2d(channels, num_queries, 1)
        )
        self.vision_projection = nn.Linear(height * width, channels, bias=False)
        self.key_projection = nn.Linear(word_channels or channels, channels, bias=False)
        self.value_projection = nn.Linear(word_channels or channels, channels, bias=False)

    def forward(
        self,
        vision: Tensor,
        words: Tensor,
        *,
        word_mask: Tensor | None = None,
        image_index: Tensor | None = None,
        return_attention: bool = False,
    ) -> Any:
        """Makes the queries of E expressions on I images.

        Args:
            vision: `[I,C,H,W]`, on the grid that the module was built for.
            words: `[E,T,word_channels]`.
            word_mask: `[E,T]`, True for a real word.
            image_index: integer `[E]`, each expression's image. Without it, I must equal E.
            return_attention: also returns each query's weights over the words, `[E,Q,T]`.

        Returns:
            The queries, `[E,Q,C]`.
        """
        with cast_together(self, vision):
            results = self.expression_stage(self.image_stage(vision), words, word_mask, image_index)
        return results if return_attention else results[0]

    def image_stage(self, vision: Tensor) -> Tensor:
        if tuple(vision.shape[1:]) != self.vision_shape:
            raise ValueError(
                f"QueryGeneration was built for [C,H,W] = {self.vision_shape}, got {list(vision.shape)}"
            )
        return call(self.vision_projection, call(self.maps, vision).flatten(2)).relu()

    def expression_stage(
        self, guides: Tensor, words: Tensor, word_mask: Tensor | None, image_index: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        (words,) = follow_autocast(without_padding(words, word_mask))
        keys, values = call(self.key_projection, words).relu(), call(self.value_projection, words).relu()
        return ops.query_attention(
            per_expression(guides, image_index), keys, values, word_mask=word_mask, scale=1
        )
