// Checks a call's tensors against its plan, and gives the steps their views of them.
#pragma once

#include "cpu/fused/work.h"

namespace cassi::fused {

// A tensor of floats for the whole batch.
struct Batched {
  Strided first;
  Index batch_stride = 0;

  Strided sample(Index index) const {
    Strided view = first;
    if (view.data) view.data += index * batch_stride;
    return view;
  }
};

inline const Tensor& checked(const Tensors& tensors, int index) {
  require(static_cast<size_t>(index) < tensors.size() && tensors[index], "a tensor is missing");
  require(tensors[index]->dtype == DType::kFloat32 && tensors[index]->device < 0, "expected float32 CPU tensors");
  return *tensors[index];
}

inline void require_shape(const Tensor& tensor, bool fits) {
  if (!fits) throw std::invalid_argument("a tensor of shape " + tensor.shape() + " does not fit the operation");
}

inline void require_contiguous(const Tensor& tensor) {
  Index elements = 1;
  for (int axis = tensor.dims - 1; axis >= 0; elements *= tensor.size[axis--])
    require(tensor.size[axis] == 1 || tensor.stride[axis] == elements, "expected contiguous results");
}

inline Batched image_operand(const Tensors& tensors, int index, const Ring& ring, Extent extent) {
  if (index < 0) return {};
  const Tensor& t = checked(tensors, index);
  require_shape(t, t.dims == 4 && t.size[0] == extent.batch && t.size[1] == ring.channels &&
                       t.size[2] << ring.level == extent.height && t.size[3] << ring.level == extent.width);
  return {{static_cast<float*>(t.data), t.stride[1], 0, t.stride[2], t.stride[3]}, t.stride[0]};
}

inline Batched weight_operand(const Tensors& tensors, const WeightShape& shape, Extent extent) {
  if (shape.tensor < 0) return {};
  const Tensor& t = checked(tensors, shape.tensor);
  const int per_sample = t.dims != 1 && t.dims != 4;
  const int64_t expected[] = {shape.outputs, shape.inputs, shape.rows, shape.columns};
  Index strides[4] = {};
  require_shape(t, t.dims > 0 && (!per_sample || t.size[0] == extent.batch));
  for (int i = 0; i < 4; ++i) {
    const bool present = i + per_sample < t.dims;
    require_shape(t, (present ? t.size[i + per_sample] : 1) == expected[i]);
    if (present) strides[i] = t.stride[i + per_sample];
  }
  return {{static_cast<float*>(t.data), strides[0], strides[1], strides[2], strides[3]}, per_sample ? t.stride[0] : 0};
}

}  // namespace cassi::fused
