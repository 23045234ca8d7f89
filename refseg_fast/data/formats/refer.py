"""RefCOCO, RefCOCO+, RefCOCOg and RefCLEF in the `refer` layout."""

import functools
import json
import pickle
from pathlib import Path
from typing import Any, NoReturn

from refseg_fast.data import masks
from refseg_fast.data.formats.source import Annotation, Source
from refseg_fast.errors import InputError

DEFAULT_PARTITIONS = {"refcoco": "unc", "refcoco+": "unc", "refcocog": "umd", "refclef": "unc"}
COCO_FOLDERS = ("images/mscoco/images/train2014", "images/train2014", "train2014")
CLEF_FOLDERS = ("images/saiapr_tc-12", "saiapr_tc-12")


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and a refs file holds plain data only")


class ReferSource(Source):
    names = tuple(DEFAULT_PARTITIONS)

    def __init__(self, root: Path, dataset: str, partition: str | None) -> None:
        super().__init__(root, dataset, partition)
        self.partition = partition or DEFAULT_PARTITIONS[dataset]
        self.instances_file = root / dataset / "instances.json"
        self.refs_file = root / dataset / f"refs({self.partition}).p"
        if not self.instances_file.is_file():
            raise InputError(
                f"{self.instances_file} is missing: --data is the folder that holds {dataset}/ and images/"
            )
        if not self.refs_file.is_file():
            existing = (
                ", ".join(sorted(path.name[5:-3] for path in (root / dataset).glob("refs(*).p"))) or "none"
            )
            raise InputError(
                f"{self.refs_file} is missing: choose --split_by from those that exist ({existing})"
            )
        folders = CLEF_FOLDERS if dataset == "refclef" else COCO_FOLDERS
        found = [root / folder for folder in folders if (root / folder).is_dir()]
        if not found:
            raise InputError(f"{root} has no images: put them in one of {', '.join(folders)}")
        self.image_folder = found[0]

    @classmethod
    def datasets_at(cls, path: Path) -> list[str]:
        return [name for name in cls.names if (path / name).is_dir()]

    def inputs(self, split: str | None) -> list[Path]:
        return [self.instances_file, self.refs_file, self.image_folder]

    def read(self, split: str | None) -> tuple[list[Annotation], list[str]]:
        try:
            with self.refs_file.open("rb") as file:
                refs = _PlainUnpickler(file, encoding="utf-8", errors="replace").load()
            labels = {label: _splits(label) for label in {ref["split"] for ref in refs}}
        except Exception as error:
            cause = " ".join(str(error).split())
            raise InputError(f"{self.refs_file} cannot be read ({cause}): fetch it again") from error
        split = split and self.split_named(split, (name for names in labels.values() for name in names))
        chosen = [ref for ref in refs if split is None or split in labels[ref["split"]]]
        try:
            instances = json.loads(self.instances_file.read_bytes())
            images = {image["id"]: image for image in instances["images"]}
            shapes = {annotation["id"]: annotation["segmentation"] for annotation in instances["annotations"]}
            return [self._annotation(ref, images, shapes) for ref in chosen], []
        except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise InputError(
                f"{self.instances_file} is damaged or does not go with {self.refs_file.name} ({error!r}): "
                "fetch both again"
            ) from error

    def _annotation(self, ref: dict[str, Any], images: dict[Any, Any], shapes: dict[Any, Any]) -> Annotation:
        sentences = [(str(sentence["sent_id"]), sentence["sent"]) for sentence in ref["sentences"]]
        if not all(isinstance(text, str) for _, text in sentences):
            raise TypeError(f"ref {ref['ref_id']} has a sentence that is not text")
        image, segmentation = images[ref["image_id"]], shapes[ref["ann_id"]]
        # A ref's own file_name carries a suffix, and names no file.
        file = self.image_folder / image["file_name"]
        mask = functools.partial(masks.from_segmentation, segmentation)
        return Annotation(file, f"ref {ref['ref_id']}", sentences, mask, frame=_frame(image, segmentation))


def _frame(image: dict[str, Any], segmentation: Any) -> tuple[int, int] | None:
    """An RLE has a size of its own, and polygons that of their image's entry."""
    part = segmentation[0] if isinstance(segmentation, list) and segmentation else segmentation
    height, width = part["size"] if isinstance(part, dict) else (image.get("height"), image.get("width"))
    return (int(height), int(width)) if height and width else None


def _splits(label: str) -> list[str]:
    """The splits that a ref belongs to: "testAB" is in testA and in testB, and every test set in "test"."""
    if label.startswith("test"):
        return [label, "test", *(f"test{letter}" for letter in label[4:])]
    return [label, "trainval"] if label in ("train", "val") else [label]
