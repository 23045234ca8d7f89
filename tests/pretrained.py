"""Tiny pretrained encoders of each family, with random weights, saved as their library saves them."""

import functools
import json
import string

import pytest
import timm
import tokenizers
import torch
import transformers as hf

from refseg_fast.checkpoints import Checkpoint, save_checkpoint
from refseg_fast.encoders import BackboneConfig, TextConfig
from refseg_fast.encoders.pretrained_text import piece_vocabulary
from refseg_fast.errors import InputError
from refseg_fast.models import build_model, model_preset
from refseg_fast.text.tokenizer import Tokenizer

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
WORDS = ["red", "circle", "left", "right", "on", "the", "tri"]
LAYERS = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
_WIDE = LAYERS | {"intermediate_size": 32}
_VISION = _WIDE | {"image_size": 32, "patch_size": 8}
_TEXT = _WIDE | {"vocab_size": 100, "max_position_embeddings": 64, "num_hidden_layers": 2}
_STAGES = {"depths": [1, 2, 1, 1]}

MODELS = {
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**_VISION)),
    "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(**LAYERS, image_size=42, patch_size=14)),
    "registers": lambda: hf.Dinov2WithRegistersModel(
        hf.Dinov2WithRegistersConfig(**LAYERS, image_size=32, patch_size=8)
    ),
    "mae": lambda: hf.ViTMAEModel(hf.ViTMAEConfig(**_VISION, mask_ratio=0.0)),
    "swin": lambda: hf.SwinForImageClassification(
        hf.SwinConfig(**_STAGES, embed_dim=8, num_heads=[1, 1, 2, 2], window_size=2, image_size=64)
    ),
    "resnet": lambda: hf.ResNetModel(hf.ResNetConfig(**_STAGES, embedding_size=16, hidden_sizes=[16] * 4)),
    "convnext": lambda: hf.ConvNextModel(hf.ConvNextConfig(**_STAGES, hidden_sizes=[8, 8, 16, 16])),
    "siglip": lambda: hf.SiglipModel(hf.SiglipConfig(vision_config=_VISION, text_config=_TEXT)),
    "clip": lambda: hf.CLIPModel(
        hf.CLIPConfig(vision_config=_VISION, text_config=_TEXT | {"bos_token_id": 98, "eos_token_id": 99})
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**_TEXT)),
    "roberta": lambda: hf.RobertaModel(hf.RobertaConfig(**_TEXT)),
}


def _bert_tokenizer():
    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    pieces = ["red", "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS[1:], *letters]
    return hf.BertTokenizer({piece: number for number, piece in enumerate(pieces)})


def _siglip_tokenizer():
    pieces = [("▁red", -1), ("</s>", 0), ("<unk>", 0), *((f"▁{word}", -1) for word in WORDS[1:])]
    pieces += [(letter, -5) for letter in "▁</>" + string.ascii_lowercase]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 2))
    tokenizer.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex("[!?,]"), "")
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="</s>", model_input_names=["input_ids"], model_max_length=64
    )


def _clip_tokenizer():
    letters = [
        *string.ascii_lowercase,
        *(f"{letter}</w>" for letter in string.ascii_lowercase),
        "re",
        "red</w>",
    ]
    pieces = letters + [f"unused{n}" for n in range(98 - len(letters))] + ["<|startoftext|>", "<|endoftext|>"]
    return hf.CLIPTokenizer({piece: n for n, piece in enumerate(pieces)}, [("r", "e"), ("re", "d</w>")])


def _roberta_tokenizer():
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *string.ascii_lowercase, "Ġc"]
    return hf.RobertaTokenizer({piece: number for number, piece in enumerate(pieces)}, [("Ġ", "c")])


TOKENIZERS = {
    "bert": _bert_tokenizer,
    "siglip": _siglip_tokenizer,
    "clip": _clip_tokenizer,
    "roberta": _roberta_tokenizer,
}


@functools.cache
def library_model(family, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = MODELS[family]().eval().requires_grad_(False)
        # Fresh weights are so small, and norms so alike, that a wrong layer would pass for the right one.
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    return model


def save_encoder(folder, family, seed=0, **options):
    library_model(family, seed).save_pretrained(folder, **options)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    if family in TOKENIZERS:
        TOKENIZERS[family]().save_pretrained(folder)
    return str(folder)


def base_flags(folder):
    """With these, the base preset runs on tiny encoders."""
    image, text = (save_encoder(folder / family, family) for family in ("dinov2", "siglip"))
    return ["--backbone.name", image, "--text.encoder", text, "--image_size", 96]


TIMM_MODELS = {
    "vit_tiny_patch16_224": {"embed_dim": 24, "depth": 3},
    "vit_small_patch14_dinov2": {"embed_dim": 24, "depth": 3, "img_size": 42},
    "swin_tiny_patch4_window7_224": {"embed_dim": 6, "depths": (1, 2, 1, 1), "window_size": 2},
    "resnet10t": {"channels": (16, 16, 16, 16)},
}


def save_timm(folder, name):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=5, **TIMM_MODELS[name])
    model.pretrained_cfg |= {"mean": MEAN, "std": STD}
    timm.models._hub.save_for_hf(model, folder, model_args=TIMM_MODELS[name], safe_serialization=True)
    return folder


def saved_model(folder, image, text, model="vlt"):
    """A fresh tiny model on those encoders."""
    torch.manual_seed(0)
    config = model_preset(model, "tiny")
    config.backbone, config.text = BackboneConfig(name=str(image)), TextConfig(encoder=str(text))
    tokenizer = Tokenizer("rules", piece_vocabulary(str(text)), 20)
    checkpoint = Checkpoint(build_model(config, len(tokenizer.vocabulary), pretrained=True).eval(), tokenizer)
    folder.mkdir(exist_ok=True)
    save_checkpoint(folder / "model.safetensors", checkpoint)
    return checkpoint


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def downloaded(build):
    try:
        return build()
    except InputError as error:
        if "could not download" not in str(error):
            raise
        pytest.skip(f"the hub is out of reach: {error}")
