"""Says what a file or a folder seems to be, when no reader takes it."""

import collections
import re
from pathlib import Path

from refseg_fast.data.formats.folders import walk
from refseg_fast.data.formats.json_lines import first_keys
from refseg_fast.data.formats.parquet import column_names
from refseg_fast.data.image_files import SUFFIXES
from refseg_fast.errors import InputError
from refseg_fast.terminal import numbered

WHAT_IS_READ = (
    "COCO instances (also from CVAT and Roboflow), LabelMe, ReasonSeg, the refer layout (RefCOCO, gRefCOCO), "
    "ReferIt, the hub's RefCOCO Parquet, and a table with the columns image, text and mask as JSON Lines, "
    "CSV or Parquet"
)
_AS_COCO = "Export it as COCO instances"
_HEAD = 1 << 16
_NAMES_SHOWN = 8
# By how the file starts. The first that matches counts.
_SIGNS = {
    rb"\A\s*\Z": "empty",
    rb"(?s)\APK.*(xl/|spreadsheet)": 'a spreadsheet. Save it as "CSV UTF-8"',
    rb"(?s)\A(PK|\x1f\x8b|\xfd7zXZ|7z\xbc|Rar!|BZh|.{257}ustar)": "an archive. Unpack it first",
    rb"\APAR1": "a Parquet file that is cut short. Fetch it again",
    rb"\A(ARROW1|\xff\xff\xff\xff)": "an Arrow file. Save it as Parquet",
    rb"\A(\xff\xfe|\xfe\xff|[ -~]\0[ -~\r\n]\0)": "UTF-16 text. Save it as UTF-8",
    rb"\A(\xff\xd8|\x89PNG|GIF8|II\*\0|MM\0\*|RIFF)": "an image, with no annotations",
    rb"\A(\x80[\x02-\x05]|\(lp\d)": "a pickle. The refer layout has it as refs(NAME).p beside instances.json",
    rb"\Aversion https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    rb"<annotations>": f"CVAT's XML. {_AS_COCO}",
    rb"<annotation[ >]": f"Pascal VOC's XML. {_AS_COCO}",
    rb"\A\s*<": "XML or HTML",
    rb'"(from_name|completed_by|polygonlabels|brushlabels)"': f"Label Studio's JSON. {_AS_COCO}",
    rb'"(shape_attributes|_via_\w+)"': f"the VGG Image Annotator's JSON. {_AS_COCO}",
    rb'"segments_info"': "COCO's panoptic annotations. Give its instances file",
    rb'"caption"\s*:': "captions, which have no masks",
    rb'(?s)\A\s*\[\s*\{.*"ref_id"': "the refer layout's refs. Put instances.json beside it",
    rb'(?s)\A\s*\[\s*\{.*"image_id"': "a model's results, without COCO's images and categories",
    rb"\A\s*\[": "a JSON list. For a table, write one object per line",
    rb"\A\d+( [-\d.e]+){4,}\s": f"YOLO's labels. {_AS_COCO}",
    rb"(?ms)\A(?=.*^names\s*:).*^(train|nc)\s*:": f"a YOLO dataset. {_AS_COCO}",
}


def not_a_dataset(path: Path) -> InputError:
    found = _of_file(path) if path.is_file() else _of_folder(path)
    return InputError(f"{found}. --data reads {WHAT_IS_READ}")


def _of_file(file: Path) -> str:
    try:
        with file.open("rb") as opened:
            head = opened.read(_HEAD).removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        return f"{file} cannot be read ({error.strerror})"
    if columns := column_names(file):
        return f"{file} seems to be a Parquet table with the columns {_listed(columns)}"
    for sign, kind in _SIGNS.items():
        if re.search(sign, head):
            return f"{file} seems to be {kind}"
    text = head.decode(errors="replace")
    if text.lstrip().startswith("{"):
        keys = first_keys(file) or re.findall(r'"([^"\n]+)"\s*:', text)
        return f"{file} seems to be JSON with the keys {_listed(keys)}"
    if "\0" in text:
        return f"{file} seems to be a binary file"
    cells = re.split("[,;\t|]", text.strip().partition("\n")[0])
    kind = f"a table with the columns {_listed(cells)}" if len(cells) > 1 else "plain text"
    return f"{file} seems to be {kind}"


def _of_folder(folder: Path) -> str:
    counts: collections.Counter[str] = collections.Counter()
    examples: dict[str, Path] = {}
    for parent, names in walk(folder):
        for name in names:
            suffix = "." + name.rpartition(".")[2].lower()
            counts[suffix] += 1
            if suffix not in examples:
                examples[suffix] = parent / name
    for suffix in (".parquet", ".arrow", ".jsonl", ".json", ".csv", ".p", ".xml", ".yaml", ".zip", ".txt"):
        if suffix in examples and examples[suffix].is_file():
            return f"{folder} holds no dataset that is read: {_of_file(examples[suffix])}"
    if images := sum(counts[suffix] for suffix in SUFFIXES):
        held = numbered(images, "image[|s]")
        return f"{folder} holds {held} and no annotations. If some are masks, list them in a table"
    return f"{folder} holds no dataset" if counts else f"{folder} is empty"


def _listed(names: list[str]) -> str:
    shown = [name.strip(' "\r')[:30] for name in dict.fromkeys(names)]
    return ", ".join(shown[:_NAMES_SHOWN]) + (", …" if len(shown) > _NAMES_SHOWN else "")
