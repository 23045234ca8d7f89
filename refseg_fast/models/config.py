"""What defines a model. A checkpoint stores it, and `train` turns each setting into a flag."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from refseg_fast.encoders import BackboneConfig, TextConfig
from refseg_fast.errors import InputError
from refseg_fast.models.additions.config import AdditionsConfig
from refseg_fast.settings import Settings, from_settings


@dataclass(kw_only=True)
class ModelConfig:
    """A model.

    Attributes:
        model: vlt, lscm, or your own as package.module.Class.
        image_size: Images keep their aspect ratio and are padded to a square of this side.
        architecture: The subclass of `SegmentationModel` that `model` names.
        head: That class's own settings.
    """

    model: str = "vlt"
    image_size: int = 256
    architecture: Any
    backbone: BackboneConfig
    text: TextConfig
    head: Any
    additions: AdditionsConfig = field(default_factory=AdditionsConfig)

    def __post_init__(self) -> None:
        if not isinstance(self.image_size, int) or self.image_size < 32:
            raise InputError(f"image_size must be a whole number of at least 32, not {self.image_size!r}")
        if self.additions.similarity and not self.text.is_pretrained:
            raise InputError(
                "additions.similarity needs SigLIP: name it as text.encoder, or set that to false"
            )
        if self.image_size % getattr(self.head, "stride", 1):
            section = self.architecture.section
            raise InputError(f"image_size must be a multiple of {section}.stride ({self.head.stride})")

    @classmethod
    def from_settings(cls, architecture: Any, settings: Settings) -> "ModelConfig":
        """Reads the model's keys, and leaves the others."""
        section = architecture.section
        return cls(
            model=settings["model"],
            image_size=settings.get("image_size", cls.image_size),
            architecture=architecture,
            backbone=from_settings(BackboneConfig, settings.get("backbone", {}), "backbone."),
            text=from_settings(TextConfig, settings.get("text", {}), "text."),
            head=from_settings(architecture.head_config, settings.get(section, {}), f"{section}."),
            additions=from_settings(AdditionsConfig, settings.get("additions", {}), "additions."),
        )

    @property
    def aligned_with(self) -> str | None:
        """The text encoder whose image tower the backbone is to run as well."""
        return str(self.text.encoder) if self.additions.similarity else None

    def settings(self) -> Settings:
        sections = {"backbone": self.backbone, "text": self.text, self.architecture.section: self.head}
        sections["additions"] = self.additions
        values = {name: asdict(section) for name, section in sections.items() if fields(section)}
        return {"model": self.model, "image_size": self.image_size} | values
