"""The layouts that `--data` reads, one reader a file."""

from refseg_fast.data.formats.coco import CocoSource
from refseg_fast.data.formats.csv_table import CsvSource
from refseg_fast.data.formats.hub_refcoco import HubRefCocoSource
from refseg_fast.data.formats.json_lines import JsonLinesSource
from refseg_fast.data.formats.labelme import LabelMeSource
from refseg_fast.data.formats.parquet import ParquetSource
from refseg_fast.data.formats.refer import ReferSource
from refseg_fast.data.formats.referit import ReferItSource
from refseg_fast.data.formats.source import Source

# The first that finds a dataset reads it. Those with phrases come before those with category names alone.
FORMATS: list[type[Source]] = [
    ReferSource,
    ReferItSource,
    JsonLinesSource,
    CsvSource,
    ParquetSource,
    HubRefCocoSource,
    CocoSource,
    LabelMeSource,
]
