"""Our modules in someone else's model: a timm backbone, and text as BERT's tokenizer pads it.

Needs `pip install transformers` and `python -m spacy download en_core_web_sm`.
"""

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoTokenizer

from refseg_fast.data.shapes import ShapeScene
from refseg_fast.nn import LinguisticContext, QueryGeneration
from refseg_fast.trees import token_parents

WIDTH, GRID = 64, 16


class Model(nn.Module):
    def __init__(self, vocabulary_size: int) -> None:
        super().__init__()
        self.backbone = timm.create_model("resnet10t", features_only=True, out_indices=[2])
        self.vision = nn.Conv2d(self.backbone.feature_info.channels()[0], WIDTH, 1)
        self.embedding = nn.Embedding(vocabulary_size, WIDTH)
        self.context = LinguisticContext(WIDTH, WIDTH, normalize=True)
        self.queries = QueryGeneration(WIDTH, GRID, num_queries=4)
        self.head = nn.Conv2d(4, 1, 3, padding=1)

    def forward(self, images: Tensor, input_ids: Tensor, attention_mask: Tensor, parents: Tensor) -> Tensor:
        vision, words = self.vision(self.backbone(images)[0]), self.embedding(input_ids)
        vision = vision + self.context(vision, words, parents, word_mask=attention_mask)
        queries = self.queries(vision, words, word_mask=attention_mask)
        logits = self.head(torch.einsum("bqc,bchw->bqhw", queries, vision) / WIDTH**0.5)
        return F.interpolate(logits, images.shape[2:], mode="bilinear")[:, 0]


def main(steps: int = 30) -> list[float]:
    torch.manual_seed(0)
    scenes = [ShapeScene("train", index) for index in range(8)]
    sentences = [scene.expressions[0].text for scene in scenes]
    images = torch.stack([torch.from_numpy(scene.image()) for scene in scenes]).permute(0, 3, 1, 2) / 255
    masks = torch.stack([torch.from_numpy(scene.mask(scene.expressions[0].object)) for scene in scenes])

    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    text = tokenizer(
        sentences, padding=True, truncation=True, return_offsets_mapping=True, return_tensors="pt"
    )
    # The tree must be over these tokens, [CLS] and word pieces included, and not over the words.
    parents = token_parents(sentences, text["offset_mapping"])

    model = Model(len(tokenizer))
    optimizer, losses = torch.optim.Adam(model.parameters(), 2e-3), []
    for _ in range(steps):
        optimizer.zero_grad()
        logits = model(images, text["input_ids"], text["attention_mask"], parents)
        loss = F.binary_cross_entropy_with_logits(logits, masks.float())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
