"""RefCOCO and its kin as the Hugging Face hub has them (lmms-lab/RefCOCO): Parquet with other columns."""

from pathlib import Path

from refseg_fast.data.formats.parquet import ParquetSource, column_names
from refseg_fast.data.formats.table import Entry


class HubRefCocoSource(ParquetSource):
    upright = False

    @classmethod
    def reads(cls, file: Path) -> bool:
        return {"image", "answer", "segmentation"} <= set(column_names(file))

    def normalised(self, entry: Entry) -> Entry:
        entry = dict(entry)
        texts = entry.pop("answer", None)
        if isinstance(texts, list):
            texts = [text for text in texts if str(text).strip(" .")]
        # Its question is the same instruction in every row.
        entry.pop("question", None)
        return super().normalised(entry | {"text": texts, "mask": entry.pop("segmentation", None)})
