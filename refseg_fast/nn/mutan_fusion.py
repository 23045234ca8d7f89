import torch
from torch import Tensor, nn

from refseg_fast import ops
from refseg_fast.nn.layers import call, call_on_pixels, is_plain
from refseg_fast.nn.layout import as_image, as_rows
from refseg_fast.ops.formulas import without_autocast


class MutanFusion(nn.Module):
    """LSCM's multimodal feature: n(tanh(Σ over heads of tanh(Lin(vision)) ⊙ tanh(Lin(sentence)))).

    Args:
        vision_channels: the width of the image features.
        sentence_channels: the width of the sentence's vector.
        channels: the width of the result.
        heads: how many products are summed.
        length: the L2 norm that n gives each pixel.

    Examples:
        >>> from refseg_fast.nn import MutanFusion
        >>> fusion = MutanFusion(vision_channels=48, sentence_channels=32, channels=64)
        >>> vision, sentences = torch.randn(1, 48, 20, 20), torch.randn(3, 32)
        >>> fusion(vision, sentences, image_index=torch.tensor([0, 0, 0])).shape
        torch.Size([3, 64, 20, 20])
    """

    float32_layers = ("sentence_heads",)

    def __init__(
        self, vision_channels: int, sentence_channels: int, channels: int, heads: int = 5, length: float = 1.0
    ) -> None:
        super().__init__()
        self.heads, self.length = heads, length
        self.vision_heads = nn.Linear(vision_channels, heads * channels)
        self.sentence_heads = nn.Linear(sentence_channels, heads * channels)

    def forward(self, vision: Tensor, sentence: Tensor, *, image_index: Tensor | None = None) -> Tensor:
        """Mixes each of E sentences into every pixel of its image.

        Args:
            vision: `[I,vision_channels,H,W]`.
            sentence: `[E,sentence_channels]`.
            image_index: integer `[E]`, each sentence's image. Without it, I must equal E.

        Returns:
            `[E,channels,H,W]`.
        """
        if image_index is None:
            if vision.shape[0] != sentence.shape[0]:
                raise ValueError(
                    f"{vision.shape[0]} images for {sentence.shape[0]} sentences: pass image_index"
                )
            image_index = torch.arange(sentence.shape[0], device=sentence.device)
        fused = self.expression_stage(self.image_stage(as_rows(vision)), sentence, image_index)
        return as_image(fused, vision.shape[2:])

    def image_stage(self, pixels: Tensor) -> Tensor:
        return call_on_pixels(self.vision_heads, pixels)

    def expression_stage(self, vision_heads: Tensor, sentence: Tensor, image_index: Tensor) -> Tensor:
        if sentence.is_cuda and is_plain(self.sentence_heads, nn.Linear):
            # For so few rows, casting the weight and its gradient would move more bytes than it saves.
            with without_autocast(sentence):
                language = self.sentence_heads(sentence.to(self.sentence_heads.weight.dtype))
        else:
            language = call(self.sentence_heads, sentence)
        language = language.tanh().unflatten(1, (self.heads, -1))
        return ops.mutan(vision_heads, language, image_index, length=self.length)
