"""Segments a photo with an exported folder, without torch or refseg_fast.

pip install onnxruntime pillow spacy tokenizers
python -m spacy download en_core_web_sm    # for LSCM, which reads each phrase's dependency tree
python run_exported.py exported/ photo.jpg "dog on the left" mask.png
"""

import json
import os
import re
import sys
import unicodedata
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

# Without this, ONNX Runtime sends reports of its use to Microsoft.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def cleaned(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold().translate(str.maketrans("‘’“”", "''\"\""))
    text = " ".join(text.split()).rstrip(". 。")
    if not text:
        sys.exit("the phrase is blank: say what to segment")
    return text


def words_and_parents(text: str, parser: str) -> tuple[list[str], list[int]]:
    if parser == "rules":  # A model of the generated shapes.
        words = re.findall(r"\w+|\S", text)
        return words, [-1] * len(words)
    import spacy

    # The blank pipeline only cuts words, which is all that VLT needs.
    document = (spacy.blank("en") if parser == "spacy_tokens" else spacy.load("en_core_web_sm"))(text)
    return [token.text for token in document], [token.head.i for token in document]


def ids_and_parents(text: str, export: dict) -> tuple[list[int], list[int]]:
    if "pieces" in export:  # A pretrained text encoder's. The graph adds its special tokens.
        import tokenizers

        tokenizer = tokenizers.Tokenizer.from_str(export["pieces"])
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True
        ids = [piece + 1 for piece in tokenizer.encode(text, add_special_tokens=False).ids]  # 0 pads.
        if not ids:
            sys.exit("the phrase has no words: say what to segment")
        return ids, [-1] * len(ids)
    words, parents = words_and_parents(text, export["parser"])
    numbers = {word: number for number, word in enumerate(export["vocabulary"], 2)}  # 1 is unknown.
    return [numbers.get(word, 1) for word in words], parents


def run(graph: Path, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A program that segments many photos keeps its sessions."""
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    outputs = session.run(None, {port.name: inputs[port.name] for port in session.get_inputs()})
    return {port.name: output for port, output in zip(session.get_outputs(), outputs, strict=True)}


def segment(folder: Path, photo: Image.Image, text: str) -> np.ndarray:
    """The mask, bool `[H,W]`."""
    export = json.loads((folder / "export.json").read_bytes())
    side, limit = export["image_size"], export["max_words"]

    if export["model"] == "lscm" and export["parser"] == "rules":
        sys.exit("this LSCM was trained on the generated shapes, whose trees only refseg_fast.load makes")
    if export["model"] == "lscm" and "pieces" in export:
        sys.exit("this LSCM reads trees over a text encoder's pieces, which only refseg_fast.load makes")
    ids, parents = ids_and_parents(cleaned(text), export)
    inputs = {
        "tokens": np.array([ids[:limit]]),
        "parents": np.array([[parent if parent < limit else -1 for parent in parents[:limit]]]),
        "image_index": np.array([0]),
    }

    width, height = (max(1, round(length * side / max(photo.size))) for length in photo.size)
    left, top = (side - width) // 2, (side - height) // 2
    square = Image.new("RGB", (side, side), (export["padding_grey"],) * 3)
    square.paste(photo.resize((width, height), Image.Resampling.BILINEAR), (left, top))

    features = run(folder / "image.onnx", {"images": np.asarray(square)[None]})
    logits = Image.fromarray(run(folder / "expression.onnx", features | inputs)["logits"][0])
    on_square = logits.resize((side, side), Image.Resampling.BILINEAR)
    inner = on_square.crop((left, top, left + width, top + height))
    return np.asarray(inner.resize(photo.size, Image.Resampling.BILINEAR)) > 0


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    folder, path, phrase, out = sys.argv[1:]
    mask = segment(Path(folder), ImageOps.exif_transpose(Image.open(path)).convert("RGB"), phrase)
    Image.fromarray(mask.astype(np.uint8) * 255).save(out)
