import sys

import pytest

from refseg_fast.errors import InputError
from refseg_fast.extras import import_extra


@pytest.mark.parametrize("minor", [14, 15])
def test_a_python_without_onnx_runtime_is_named(monkeypatch, minor):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with monkeypatch.context() as patch, pytest.raises(InputError) as raised:
        patch.setattr(sys, "version_info", (3, minor))
        import_extra("onnxruntime", "export")
    assert ("with Python 3.14" in str(raised.value)) == (minor == 15)
