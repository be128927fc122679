// Lets bound functions take a torch.Tensor as a cassi::Tensor, through its Python attributes.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/tensor.h"

namespace pybind11::detail {

template <>
struct type_caster<cassi::Tensor> {
  PYBIND11_TYPE_CASTER(cassi::Tensor, const_name("torch.Tensor"));

  bool load(handle source, bool) {
    // Never freed: destructors of statics would run after the interpreter has gone.
    static const Names& names = *new Names;
    if (!isinstance(source, names.tensor)) return false;

    const object dtype = source.attr(names.dtype);
    int index = 0;
    while (index < kDTypes && !dtype.is(names.dtypes[index])) ++index;
    if (index == kDTypes)
      throw type_error("expected float32, float16, bfloat16 or int32, got " + std::string(str(dtype)));
    value.dtype = static_cast<cassi::DType>(index);

    if (source.attr(names.is_cpu).cast<bool>())
      value.device = -1;
    else if (source.attr("is_cuda").cast<bool>())
      value.device = source.attr("get_device")().cast<int>();
    else
      throw value_error("expected a CPU or CUDA tensor, got one on " + std::string(str(source.attr("device"))));

    const tuple sizes = source.attr(names.shape), strides = source.attr(names.stride)();
    if (sizes.size() > cassi::Tensor::kMaxDims) throw value_error("expected at most 5 axes");
    value.dims = static_cast<int>(sizes.size());
    for (int i = 0; i < value.dims; ++i) {
      value.size[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(sizes.ptr(), i));
      value.stride[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(strides.ptr(), i));
    }
    value.data = PyLong_AsVoidPtr(source.attr(names.data_ptr)().ptr());
    if (PyErr_Occurred()) throw error_already_set();
    return true;
  }

 private:
  static constexpr int kDTypes = 4;

  struct Names {
    static object intern(const char* name) { return reinterpret_steal<object>(PyUnicode_InternFromString(name)); }

    object torch = module_::import("torch"), tensor = torch.attr("Tensor");
    object dtypes[kDTypes] = {torch.attr("float32"), torch.attr("float16"), torch.attr("bfloat16"),
                              torch.attr("int32")};  // in the order of cassi::DType
    object dtype = intern("dtype"), is_cpu = intern("is_cpu"), shape = intern("shape"), stride = intern("stride"),
           data_ptr = intern("data_ptr");
  };
};

}  // namespace pybind11::detail
