// What the CUDA module offers besides its kernels.
#pragma once

#include <string>

namespace cassi::cuda {

// The offsets travel in a kernel's 4 KB of arguments, so that a launch copies nothing and can be captured in a graph.
constexpr int kMaxBands = 256;

// Why the kernels cannot run on a device, or "" if they can.
std::string problem(int device);

}  // namespace cassi::cuda
