// A borrowed view of a torch.Tensor. Nothing here links libtorch, so one build serves every torch version.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace cassi {

enum class DType { kFloat32, kFloat16, kBFloat16, kInt32 };

struct Tensor {
  static constexpr int kMaxDims = 5;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int device = -1;  // the CUDA device's index, or -1 for the CPU
  int dims = 0;
  int64_t size[kMaxDims] = {};
  int64_t stride[kMaxDims] = {};  // in elements

  std::string shape() const {
    std::string text = "(";
    for (int i = 0; i < dims; ++i) text += (i ? ", " : "") + std::to_string(size[i]);
    return text + ")";
  }
};

// Raises ValueError in Python.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace cassi
