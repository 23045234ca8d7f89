"""Small datasets on disk, in each layout."""

import json
import pickle

import numpy as np
from PIL import Image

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
