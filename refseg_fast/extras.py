"""Libraries that only some users need."""

import importlib
import os
import sys
from typing import Any

from refseg_fast.errors import InputError

# ONNX Runtime, OpenVINO and Gradio report to their makers, some as they are imported, unless these are set.
NO_TELEMETRY = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
}


def import_extra(module: str, extra: str) -> Any:
    os.environ.update(NO_TELEMETRY)
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        remedy = f'pip install "refseg_fast[{extra}]"'
        if error.name == "onnxruntime" and sys.version_info >= (3, 15):
            remedy += ", with Python 3.14 if it has no build for this Python yet"
        raise InputError(f"{error.name} is not installed: {remedy}") from None
