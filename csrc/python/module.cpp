#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "crf/mean_field.h"

namespace py = pybind11;

namespace {

template <class T>
using Contiguous = py::array_t<T, py::array::c_style>;

// refseg_fast.crf.refine checks the arguments for the user; the check here only keeps memory safe.
Contiguous<float> refine_crf(const Contiguous<uint8_t>& image, const Contiguous<float>& logits, int steps,
                             double smoothness_sigma, double smoothness_weight, double appearance_sigma,
                             double color_sigma, double appearance_weight) {
  if (image.ndim() != 3 || logits.ndim() != 3 || image.shape(0) != logits.shape(1) ||
      image.shape(1) != logits.shape(2) || image.shape(2) != 3 || steps < 0) {
    throw py::value_error("expected an [H,W,3] image, [E,H,W] logits and steps >= 0");
  }
  const py::ssize_t masks = logits.shape(0), height = logits.shape(1), width = logits.shape(2);
  Contiguous<float> refined({masks, height, width});
  const refseg::crf::Image pixels{image.data(), height, width};
  const float* source = logits.data();
  float* target = refined.mutable_data();
  {
    const py::gil_scoped_release unlocked;
    refseg::crf::refine(
        pixels, source, masks,
        {steps, smoothness_sigma, smoothness_weight, appearance_sigma, color_sigma, appearance_weight},
        target);
  }
  return refined;
}

}  // namespace

PYBIND11_MODULE(_refseg_fast, module) {
  module.attr("source_digest") = SOURCE_DIGEST;
  module.attr("compiler") = COMPILER;
  module.attr("cuda_absent") = CUDA_ABSENT;
  module.def("refine_crf", refine_crf, py::arg("image"), py::arg("logits"), py::kw_only(), py::arg("steps"),
             py::arg("smoothness_sigma"), py::arg("smoothness_weight"), py::arg("appearance_sigma"),
             py::arg("color_sigma"), py::arg("appearance_weight"));
}
