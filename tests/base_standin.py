"""The base preset at its full size without a download, for counting and timing."""

import torch
import torch.nn.functional as F

from refseg_fast.checkpoints import STARTER_FILE, read_description
from refseg_fast.encoders.origins import Origin, rebuilding
from refseg_fast.models import build_model, model_preset
from refseg_fast.reference import text


def base_model(name):
    """With random weights. The starter's checkpoint describes the encoders."""
    described = read_description(STARTER_FILE)["encoders"].values()
    with rebuilding(Origin(**origin | {"digest": None}) for origin in described):
        model = build_model(model_preset(name, "base"), 0)
    for weight in model.parameters():
        if not weight.requires_grad:
            torch.nn.init.normal_(weight, 0 if weight.dim() > 1 else 0.1, 0.02)
    return model


class BatchedSiglip(text.PretrainedTextEncoder):
    """All sentences at once, as a user would run SigLIP. Its padding is also its closing token."""

    def states(self, tokens, word_mask):
        padding = self.closing[0]
        ids = F.pad(
            torch.where(word_mask, tokens - 1, padding), (0, self.length - tokens.shape[1]), value=padding
        )
        result = self.network(ids)
        return result.last_hidden_state[:, : tokens.shape[1]] * word_mask[:, :, None], result.pooler_output


def with_batched_text(reference):
    if getattr(getattr(reference, "text", None), "sees_padding", False):
        reference.text.__class__ = BatchedSiglip
    return reference
