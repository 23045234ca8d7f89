// From torch's tensors to the plain views that kernels take.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "common/problems.h"

namespace refseg {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// Checks a call's tensors against its first one, and allocates its results. Users' mistakes are explained
// in Python; these checks only keep a direct call from reading out of bounds.
class Call {
 public:
  explicit Call(const Tensor& first) : dtype_(first.scalar_type()) {
    STD_TORCH_CHECK(
        dtype_ == ScalarType::Float || dtype_ == ScalarType::BFloat16 || dtype_ == ScalarType::Half,
        "the kernels take float32, bfloat16 and float16");
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(first.get(), &dtype_code_));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(first.get(), &device_type_));
    device_index_ = first.get_device_index();
  }

  int32_t device_index() const { return device_index_; }

  // `sizes` is [B,rows,columns] or [B,heads,rows,columns].
  Matrices read(const Tensor& tensor, Sizes sizes) const { return matrices(tensor, sizes, dtype_); }
  Matrices read(const OptionalTensor& tensor, Sizes sizes) const {
    return tensor ? read(*tensor, sizes) : Matrices{};
  }
  Matrices read_float32(const Tensor& tensor, Sizes sizes) const {
    return matrices(tensor, sizes, ScalarType::Float);
  }
  Matrices read_float32(const OptionalTensor& tensor, Sizes sizes) const {
    return tensor ? read_float32(*tensor, sizes) : Matrices{};
  }

  template <class Value>
  PerWord<Value> read_per_word(const OptionalTensor& tensor, int64_t batch, int64_t words) const {
    if (!tensor) return {};
    check(*tensor, {batch, words}, std::is_same_v<Value, bool> ? ScalarType::Bool : ScalarType::Long);
    return {static_cast<const Value*>(tensor->const_data_ptr()), tensor->stride(0), tensor->stride(1)};
  }

  // A new contiguous tensor, which `view` then describes.
  Tensor allocate(Matrices& view, Sizes sizes) const {
    Tensor tensor = empty(sizes, dtype_code_);
    view = describe(tensor, dtype_);
    return tensor;
  }
  Tensor allocate_float32(Matrices& view, Sizes sizes) const {
    Tensor tensor = empty(sizes, aoti_torch_dtype_float32());
    view = describe(tensor, ScalarType::Float);
    return tensor;
  }

  // A few contiguous float32 values, which are not matrices.
  float* read_floats(const Tensor& tensor, Sizes sizes) const {
    check(tensor, sizes, ScalarType::Float);
    STD_TORCH_CHECK(tensor.is_contiguous(), "the tensor is not contiguous");
    return static_cast<float*>(const_cast<void*>(tensor.const_data_ptr()));
  }
  Tensor allocate_floats(float*& values, Sizes sizes) const {
    Tensor tensor = empty(sizes, aoti_torch_dtype_float32());
    values = read_floats(tensor, sizes);
    return tensor;
  }

  void check(const Tensor& tensor, Sizes sizes, ScalarType dtype) const {
    int32_t device_type;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &device_type));
    STD_TORCH_CHECK(device_type == device_type_ && tensor.get_device_index() == device_index_,
                    "the tensors are on different devices");
    STD_TORCH_CHECK(tensor.scalar_type() == dtype, "the tensors' dtypes do not match");
    STD_TORCH_CHECK(tensor.sizes().equals(sizes), "the tensors' shapes do not match");
  }

 private:
  Tensor empty(Sizes sizes, int32_t dtype_code) const {
    int64_t strides[4];
    for (int64_t axis = sizes.size() - 1, stride = 1; axis >= 0; --axis) {
      strides[axis] = stride;
      stride *= std::max<int64_t>(sizes[axis], 1);
    }
    AtenTensorHandle handle;
    TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides, dtype_code,
                                                    device_type_, device_index_, &handle));
    return Tensor(handle);
  }

  Matrices matrices(const Tensor& tensor, Sizes sizes, ScalarType dtype) const {
    check(tensor, sizes, dtype);
    return describe(tensor, dtype);
  }

  static Matrices describe(const Tensor& tensor, ScalarType dtype) {
    const Sizes strides = tensor.strides();
    const size_t rank = strides.size();
    return {const_cast<void*>(tensor.const_data_ptr()),
            dtype == ScalarType::Float      ? DType::float32
            : dtype == ScalarType::BFloat16 ? DType::bfloat16
                                            : DType::float16,
            strides[0],
            rank == 4 ? strides[1] : 0,
            strides[rank - 2],
            strides[rank - 1]};
  }

  ScalarType dtype_;
  int32_t dtype_code_, device_type_, device_index_;
};

}  // namespace refseg
