"""An mkdocs hook that adds the README, and the other files outside docs/ that the pages link to."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path in [
        *(ROOT / name for name in ("README.md", "CHANGELOG.md", "LICENSE", "NOTICE")),
        *ROOT.glob("examples/*.py"),
    ]:
        name = "index.md" if path.name == "README.md" else path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """On the site, those files lie beside the pages."""
    if "/" in page.file.src_uri:
        return markdown
    return markdown.replace("](docs/", "](").replace("](../", "](")
