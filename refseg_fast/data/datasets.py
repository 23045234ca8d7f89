"""From the user's --data and --dataset to a split."""

from dataclasses import dataclass
from pathlib import Path

from refseg_fast.data.cache import cached_split
from refseg_fast.data.division import Division
from refseg_fast.data.formats import FORMATS, Source
from refseg_fast.data.records import Split
from refseg_fast.data.shapes import shapes_split
from refseg_fast.errors import InputError
from refseg_fast.text.parsers import RULES


@dataclass(kw_only=True)
class DataConfig:
    """A dataset.

    Attributes:
        data: A folder in the refer or the ReferIt layout, or a JSON Lines file. Without it, generated shapes.
        dataset: For a folder: refcoco, refcoco+, refcocog, refclef or referit. By default, the first there.
        split_by: The partition: unc, umd, google or berkeley. By default unc, and umd for refcocog.
        skip_broken: Leaves out, and counts, samples whose files are missing or broken.
    """

    data: str | None = None
    dataset: str | None = None
    split_by: str | None = None
    skip_broken: bool = False


def open_split(
    config: DataConfig,
    split: str | None,
    parser: str = RULES,
    division: Division = "by_content",
    *,
    made: bool = False,
) -> Split:
    """With `split` None, all of the data. The default parser needs no spaCy.

    `division` says what to make of a dataset without splits. `made` adds the phrases that are made from
    category names, and the absent categories.
    """
    source = open_source(config)
    if source is None:
        return shapes_split(split or "all")
    source.division = "whole" if split is None else division
    # 0.1.0 took such masks for broken, and its runs must go on with the samples that they had.
    source.cuts_soft_edges = not (division == "by_name" and config.skip_broken)
    return cached_split(source, split, parser, skip_broken=config.skip_broken)


def default_dataset(data: object) -> str | None:
    """The one that is read without `--dataset`. A wrong `data` is refused where it is opened."""
    found = _datasets_at(Path(data).expanduser()) if isinstance(data, str | Path) else []
    return found[0][0] if found else None


def _datasets_at(path: Path) -> list[tuple[str, type[Source]]]:
    return [(name, reader) for reader in FORMATS for name in reader.datasets_at(path)]


def open_source(config: DataConfig) -> Source | None:
    """None for the generated shapes."""
    if config.data is None:
        if config.dataset or config.split_by:
            raise InputError("--dataset and --split_by need --data, the folder that holds the dataset")
        return None
    path = Path(config.data).expanduser().absolute()
    if not path.exists():
        raise InputError(f"{config.data} does not exist: --data is a dataset's folder or a JSON Lines file")
    if path.is_file() and (config.dataset or config.split_by):
        raise InputError(f"{config.data} is a dataset of its own: leave out --dataset and --split_by")
    present = _datasets_at(path)
    named = [(name, reader) for reader in FORMATS for name in reader.names]
    names = ", ".join(dict(named + present))
    if config.dataset:
        # A reader that is asked for by name says best what it lacks.
        present = [
            (name, reader) for name, reader in present + named if name.lower() == config.dataset.lower()
        ]
        if not present:
            raise InputError(f"unknown dataset {config.dataset!r}: choose from {names}")
    if not present:
        raise InputError(f"{config.data} holds none of {names}: for your own data, give a JSON Lines file")
    dataset, reader = present[0]
    return reader(path, dataset, config.split_by)
