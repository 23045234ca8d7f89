"""ReferIt in the layout that LSCM's authors use."""

import functools
import json
from pathlib import Path

from refseg_fast.data import masks
from refseg_fast.data.formats.source import Annotation, Reading, Source
from refseg_fast.errors import InputError

QUERY_PREFIX = "referit_query_"


class ReferItSource(Source):
    names = ("referit",)

    def __init__(self, root: Path, dataset: str, partition: str | None) -> None:
        super().__init__(root, dataset, partition)
        self.queries = {
            path.stem.removeprefix(QUERY_PREFIX): path for path in root.glob(f"{QUERY_PREFIX}*.json")
        }
        if not self.queries:
            raise InputError(
                f"{root} has no {QUERY_PREFIX}*.json: --data is the folder that holds those files"
            )
        # The authors keep the queries in data/, and the rest in data/referit/.
        self.folder = root / "referit" if (root / "referit" / "mask").is_dir() else root

    @classmethod
    def datasets_at(cls, path: Path) -> list[str]:
        return ["referit"] if any(path.glob(f"{QUERY_PREFIX}*.json")) else []

    def inputs(self, split: str | None) -> list[Path]:
        return [*self._query_files(split), self.folder / "mask"]

    def _query_files(self, split: str | None) -> list[Path]:
        files = {name: [path] for name, path in self.queries.items()}
        if "train" in files and "val" in files:
            files.setdefault("trainval", files["train"] + files["val"])
        if split is None:
            repeated = ("train", "val") if "trainval" in files else ()
            return [path for name in sorted(files) if name not in repeated for path in files[name]]
        return files[self.split_named(split, files)]

    def read(self, split: str | None) -> Reading:
        annotations = []
        for file in self._query_files(split):
            try:
                regions = json.loads(file.read_bytes()).items()
                annotations += [self._annotation(name, texts) for name, texts in regions]
            except (AttributeError, TypeError, ValueError, RecursionError) as error:
                raise InputError(f"{file} cannot be read ({error}): fetch it again") from error
        return annotations, []

    def _annotation(self, name: str, texts: list[str]) -> Annotation:
        if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
            raise TypeError(f"{name} has no list of expressions")
        image, mask = (
            self.folder / "images" / f"{name.rpartition('_')[0]}.jpg",
            self.folder / "mask" / f"{name}.mat",
        )
        sentences = [(f"{name}_{number}", text) for number, text in enumerate(texts)]
        return Annotation(image, f"region {name}", sentences, functools.partial(_read_mask, mask), mask)


def _read_mask(path: Path, size: tuple[int, int]) -> str:
    import scipy.io

    if not path.is_file():
        raise InputError(f"{path} is missing")
    try:
        labels = scipy.io.loadmat(path)["segimg_t"]
    except Exception as error:
        raise InputError(f"{path} cannot be read ({error!r}): replace it") from error
    masks.check_size(path, labels.shape, size)
    # 0 is the object, and -1 the background.
    return masks.encode(labels == 0)
