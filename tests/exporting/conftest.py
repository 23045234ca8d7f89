import pytest

import refseg_fast
from refseg_fast.errors import InputError
from refseg_fast.extras import import_extra


@pytest.fixture(scope="session")
def export():
    """The function, or a skip that names the missing extra."""
    from refseg_fast.exporting import export

    try:
        import_extra("onnxruntime", "export"), import_extra("onnxscript", "export")
    except InputError as error:
        pytest.skip(str(error))
    return export


@pytest.fixture(scope="session")
def exported(export, trained, tmp_path_factory):
    """A folder for each tiny model."""
    folders = {name: tmp_path_factory.mktemp("mes modèles") / name for name in trained}
    for name, folder in folders.items():
        assert export(trained[name], folder).difference < 1e-4
    return folders


@pytest.fixture
def without_tracing(exported, monkeypatch):
    """Exports get the graphs that were traced from the tiny VLT."""
    stored = refseg_fast.load(exported["vlt"]).checkpoint
    graphs = (stored.image_graph, stored.expression_graph)
    monkeypatch.setattr("refseg_fast.exporting.run.stage_graphs", lambda model: graphs)
