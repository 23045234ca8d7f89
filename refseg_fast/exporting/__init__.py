"""From a checkpoint to a folder of ONNX graphs."""

from refseg_fast.exporting.run import export as export
