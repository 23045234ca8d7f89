"""Small datasets on disk, in each layout."""

import json
import pickle

import numpy as np
from PIL import Image

from refseg_fast.data.datasets import DataConfig, open_split
from refseg_fast.data.shapes import ShapeScene


def write_json_lines(folder, images=6):
    """Generated scenes as a user's dataset: two objects per image, with one or two phrases each."""
    lines = []
    for index in range(images):
        scene = ShapeScene("train", index)
        Image.fromarray(scene.image()[:120]).save(folder / f"{index}.png")
        for number in list(dict.fromkeys(e.object for e in scene.expressions))[:2]:
            Image.fromarray(scene.mask(number)[:120] * 255).save(folder / f"{index}-{number}.png")
            texts = [e.text for e in scene.expressions if e.object == number][: 1 + index % 2]
            lines.append({"image": f"{index}.png", "text": texts, "mask": f"{index}-{number}.png"})
    return write_lines(folder / "data.jsonl", lines)


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def box(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


def write_refer(
    root, refs, *, dataset="refcoco", partition="unc", folder="images/mscoco/images/train2014", picture=None
):
    """`refs` are (image id, split, segmentation, sentences). Equal shapes share an annotation."""
    (root / dataset).mkdir(parents=True, exist_ok=True)
    (root / folder).mkdir(parents=True, exist_ok=True)
    images, annotations, entries, sentence_id = {}, {}, [], 0
    for ref_id, (image_id, split, segmentation, texts) in enumerate(refs):
        if image_id not in images:
            pixels = picture(image_id) if picture else np.full((20, 30, 3), 10 * image_id, np.uint8)
            Image.fromarray(pixels).save(root / folder / f"{image_id}.jpg")
            images[image_id] = {
                "id": image_id,
                "file_name": f"{image_id}.jpg",
                "height": len(pixels),
                "width": len(pixels[0]),
            }
        annotation = annotations.setdefault(
            str((image_id, segmentation)), {"id": ref_id, "segmentation": segmentation}
        )
        sentences = [
            {"sent_id": sentence_id + n, "sent": text, "raw": "NOT THIS"} for n, text in enumerate(texts)
        ]
        sentence_id += len(texts)
        entries.append(
            {"ref_id": ref_id, "ann_id": annotation["id"], "image_id": image_id, "split": split}
            | {"file_name": f"{image_id}_{ref_id}.jpg", "sentences": sentences}
        )
    instances = {"images": list(images.values()), "annotations": list(annotations.values())}
    (root / dataset / "instances.json").write_text(json.dumps(instances))
    (root / dataset / f"refs({partition}).p").write_bytes(pickle.dumps(entries, protocol=0))
    return root


def write_photo(path, seed=0, size=(64, 48)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)).save(
        path
    )
    return path


def write_coco(file, photos, folder=None, first_seed=0, size=(64, 48)):
    """`photos` are lists of (name, segmentation), each perhaps with a dict of the annotation's other keys."""
    names = list(dict.fromkeys(name for objects in photos for name, *_ in objects))
    coco = {
        "images": [],
        "annotations": [],
        "categories": [{"id": n, "name": v} for n, v in enumerate(names, 1)],
    }
    for number, objects in enumerate(photos):
        write_photo((folder or file.parent) / f"{number}.png", first_seed + number, size)
        coco["images"].append(
            {"id": number, "file_name": f"{number}.png", "width": size[0], "height": size[1]}
        )
        for name, segmentation, *extra in objects:
            entry = {"id": len(coco["annotations"]), "image_id": number, "category_id": names.index(name) + 1}
            coco["annotations"].append(entry | {"iscrowd": 0, "segmentation": segmentation} | dict(*extra))
    return write_json(file, coco)


def write_json(file, document):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(document))
    return file


def samples_of(split):
    """Each expression, with its scene."""
    return [(e, scene) for scene in map(split.scene, range(split.image_count)) for e in scene.expressions]


def areas(path, split=None, **options):
    """Each phrase with its mask's area, and with that of what it ignores if there is any."""
    found = []
    for e, scene in samples_of(open_split(DataConfig(data=path, **options), split)):
        ignored = [] if scene.ignore(e.object) is None else [scene.ignore(e.object).sum()]
        found.append((e.text, scene.mask(e.object).sum(), *ignored))
    return found
