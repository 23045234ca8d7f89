"""The settings that would do nothing, given the others."""

from refseg_fast.models.registry import MODELS
from refseg_fast.training.config import TrainConfig


def unused_settings(config: TrainConfig) -> dict[str, str]:
    """By key, the end of the sentence "It does nothing …". A model's settings list theirs as `unused`."""
    unused = dict(getattr(config.model.head, "unused", {}))
    if config.model.additions.refine:
        unused.pop("recipe.level_weight", None)
    if not issubclass(config.model.architecture, tuple(MODELS.values())):
        for name in ("similarity", "refine", "presence"):
            unused[f"additions.{name}"] = "to a model of your own"
    if config.data.data is None:
        unused["skip_broken"] = "without --data"
    if config.model.backbone.name == "tiny":
        unused["backbone.output_stride"] = 'to the "tiny" backbone'
    if config.model.text.vectors == "random":
        unused["text.common_words"] = "with text.vectors random"
    if config.model.text.is_pretrained:
        for name in ("vectors", "dimensions", "common_words"):
            unused[f"text.{name}"] = "beside a pretrained text.encoder, which --preset small does not have"
    else:
        unused["text.recurrent"] = "without a pretrained text.encoder"
    if not config.model.additions.refine:
        unused["additions.channels"] = "without additions.refine"
    text, backbone = config.model.text, config.model.backbone
    if (backbone.frozen or backbone.weights == "random") and (text.frozen or not text.is_pretrained):
        unused["recipe.encoder_rate"] = "unless a pretrained encoder is fine-tuned"
    if config.recipe.weight_decay == 0:
        unused["recipe.decay_linear"] = "with recipe.weight_decay 0"
    if not config.recipe.augment:
        unused["recipe.views"] = "with recipe.augment false"
    if config.run.feature_cache_gb and not config.model.backbone.frozen:
        unused["feature_cache_gb"] = "with backbone.frozen false"
    if config.run.feature_cache_gb and config.recipe.augment and config.recipe.views is None:
        unused["feature_cache_gb"] = "with recipe.views null, as no view comes twice"
    if config.run.init:
        for key in ("backbone.name", "backbone.weights", "text.common_words"):
            unused[key] = "with --init, whose checkpoint brings the weights and the words"
    return unused
