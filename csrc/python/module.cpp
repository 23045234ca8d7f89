#include <pybind11/pybind11.h>

PYBIND11_MODULE(_refseg_fast, module) {
  module.attr("source_digest") = SOURCE_DIGEST;
  module.attr("compiler") = COMPILER;
  module.attr("cuda_absent") = CUDA_ABSENT;
}
