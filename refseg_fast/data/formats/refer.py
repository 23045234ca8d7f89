"""The `refer` layout: RefCOCO and its kin, gRefCOCO, RRSIS-D, and any other dataset that follows them."""

import functools
import pickle
import re
from pathlib import Path
from typing import Any, NoReturn

from refseg_fast.data import masks
from refseg_fast.data.formats.coco import compact_polygons, frame_of, plain_id
from refseg_fast.data.formats.folders import walk
from refseg_fast.data.formats.image_folders import find_images
from refseg_fast.data.formats.json_files import read_json
from refseg_fast.data.formats.source import Annotation, Reading, Source
from refseg_fast.data.formats.spellings import plain_split
from refseg_fast.data.image_files import Size
from refseg_fast.errors import InputError

DEFAULT_PARTITIONS = {"refcoco": "unc", "refcoco+": "unc", "refcocog": "umd", "refclef": "unc"}
COCO_FOLDERS = ("images/mscoco/images/train2014", "images/train2014", "train2014")
CLEF_FOLDERS = ("images/saiapr_tc-12", "saiapr_tc-12")
INSTANCES = "instances.json"

_REFS_FILE = re.compile(r"\w*refs\((.+)\)\.(?:p|pkl|pickle|json)|(g?refs)\.(?:pkl|pickle|json)|(.+)\.p")
_Entries = dict[str, dict[str, Any]]


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and a refs file holds plain data only")


class ReferSource(Source):
    """`--data` is the root, one dataset's folder, or one of its refs files."""

    names = tuple(DEFAULT_PARTITIONS)
    has_partitions = True

    def __init__(self, path: Path, dataset: str, partition: str | None) -> None:
        super().__init__(path, dataset, partition)
        self.folder = _folders(path).get(dataset, path / dataset)
        self.instances_file = self.folder / INSTANCES
        if not self.instances_file.is_file():
            raise InputError(
                f"{self.instances_file} is missing: --data is the folder that holds {dataset}/ and images/"
            )
        files = {_partition(path.name): path} if path.is_file() else _refs_files(self.folder)
        usual = None if path.is_file() else DEFAULT_PARTITIONS.get(dataset)
        self.partition = partition or usual or ("unc" if "unc" in files else min(files, default="unc"))
        if self.partition not in files:
            raise InputError(
                f"{self.folder / f'refs({self.partition}).p'} is missing: "
                f"choose --split_by from those that exist ({', '.join(sorted(files)) or 'none'})"
            )
        self.refs_file = files[self.partition]

    @classmethod
    def datasets_at(cls, path: Path) -> list[str]:
        return list(_folders(path))

    def inputs(self, split: str | None) -> list[Path]:
        return [self.instances_file, self.refs_file]

    def read(self, split: str | None) -> Reading:
        refs, labels = self._refs()
        if split is not None:
            name = plain_split(self.split_named(split, (name for names in labels.values() for name in names)))
            chosen = {label for label, names in labels.items() if name in map(plain_split, names)}
            refs = [ref for ref in refs if ref["split"] in chosen]
        instances = read_json(self.instances_file, compact_polygons)
        try:
            images, shapes, categories = (
                {plain_id(entry["id"]): entry for entry in entries}
                for entries in (
                    instances["images"],
                    instances["annotations"],
                    instances.get("categories", ()),
                )
            )
            # A ref's own file_name carries a suffix, and names no file.
            files = self._images([images[plain_id(ref["image_id"])]["file_name"] for ref in refs])
            ids = [sentence.get("sent_id") for ref in refs for sentence in ref["sentences"]]
            has_ids = None not in ids and len(set(ids)) == len(ids)
            return [_annotation(ref, has_ids, files, images, shapes, categories) for ref in refs], []
        except InputError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
            raise InputError(
                f"{self.instances_file} is damaged or does not go with {self.refs_file.name} ({error!r}): "
                "fetch both again"
            ) from error

    def _refs(self) -> tuple[list[dict[str, Any]], dict[str, list[str]]]:
        """With the splits that each of their labels belongs to."""
        try:
            if self.refs_file.suffix == ".json":
                refs = read_json(self.refs_file)
            else:
                with self.refs_file.open("rb") as file:
                    refs = _PlainUnpickler(file, encoding="utf-8", errors="replace").load()
            return refs, {label: _splits(label) for label in {ref["split"] for ref in refs}}
        except InputError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())
            raise InputError(f"{self.refs_file} cannot be read ({cause}): fetch it again") from error

    def _images(self, names: list[str]) -> dict[str, Path]:
        root, own = self.folder.parent, self.folder
        public = [root / name for name in (CLEF_FOLDERS if self.dataset == "refclef" else COCO_FOLDERS)]
        usual = [own / "images", own, root / "images" / self.dataset, root / "images"]
        usual = public + usual if self.dataset in DEFAULT_PARTITIONS else usual + public
        return find_images(names, usual, root, self.dataset)


def _folders(path: Path) -> dict[str, Path]:
    """By the dataset's name, with the default first."""
    if path.is_file():
        is_refs = _partition(path.name) and (path.parent / INSTANCES).is_file()
        return {path.parent.name: path.parent} if is_refs else {}
    public = {name: path / name for name in DEFAULT_PARTITIONS if (path / name).is_dir()}
    found = (folder for folder, names in walk(path, 2) if INSTANCES in names and _refs_files(folder))
    folders = public | {folder.name: folder for folder in found}
    # A folder of Parquet files may be called refcoco too.
    return dict(sorted(folders.items(), key=lambda item: item[0] not in public)) if _any_refs(folders) else {}


def _any_refs(folders: dict[str, Path]) -> bool:
    return any((folder / INSTANCES).is_file() or _refs_files(folder) for folder in folders.values())


def _partition(name: str) -> str:
    found = _REFS_FILE.fullmatch(name)
    return found[found.lastindex or 0] if found and not name.startswith(".") else ""


def _refs_files(folder: Path) -> dict[str, Path]:
    """By partition. Of a pickle and its copy as JSON, the pickle is read."""
    return {_partition(file.name): file for file in sorted(folder.glob("*.[pj]*")) if _partition(file.name)}


def _annotation(
    ref: dict[str, Any],
    has_ids: bool,
    files: dict[str, Path],
    images: _Entries,
    shapes: _Entries,
    categories: _Entries,
) -> Annotation:
    sentences = [
        (str(s["sent_id"]) if has_ids else f"{ref['ref_id']}_{number}", s["sent" if "sent" in s else "raw"])
        for number, s in enumerate(ref["sentences"])
    ]
    if not all(isinstance(text, str) for _, text in sentences):
        raise TypeError(f"ref {ref['ref_id']} has a sentence that is not text")
    image = images[plain_id(ref["image_id"])]
    targets = [shapes[id] for id in _ids(ref["ann_id"])]
    segmentations = [target["segmentation"] for target in targets]
    if isinstance(ref["ann_id"], list | tuple) and targets:
        # gRefCOCO's masks leave crowds out. With nothing else, the mask is empty, but not on purpose.
        segmentations = [t["segmentation"] for t in targets if not t.get("iscrowd")] or [[]]
    ids = _ids(ref.get("category_id", [target.get("category_id") for target in targets]))
    names = sorted({str(categories[id].get("name", id)) for id in ids if id in categories})
    return Annotation(
        files[image["file_name"]],
        f"ref {ref['ref_id']}",
        sentences,
        [functools.partial(masks.from_segmentation, segmentation) for segmentation in segmentations],
        frame=_frame(image, segmentations[0] if segmentations else []),
        columns={"category": ", ".join(names)} if names else {},
    )


def _ids(written: Any) -> list[str]:
    """One id or a list of them. -1 stands for none."""
    ids = map(plain_id, written if isinstance(written, list | tuple) else [written])
    return [id for id in ids if id != "-1"]


def _frame(image: dict[str, Any], segmentation: Any) -> Size | None:
    """An RLE has a size of its own, and polygons that of their image's entry."""
    part = segmentation[0] if isinstance(segmentation, list) and segmentation else segmentation
    return frame_of(
        dict(zip(("height", "width"), part["size"], strict=True)) if isinstance(part, dict) else image
    )


def _splits(label: str) -> list[str]:
    """The splits that a ref belongs to: "testAB" is in testA and in testB, and every test set in "test"."""
    if label.startswith("test"):
        letters = label[4:] if label[4:].isupper() else ""
        return [label, "test", *(f"test{letter}" for letter in letters)]
    return [label, "trainval"] if plain_split(label) in ("train", "val") else [label]
