// The physics kernels, with operands that bindings/physics.cpp has checked. Detector images are float32.
// S sums the shifted bands, so that Φx = S(mask ⊙ x).
#pragma once

#include <vector>

#include "physics/geometry.h"

namespace cassi::physics {

// out = S(cube ⊙ mask), with S's weights raised to `power`.
struct Measure {
  Geometry geometry;
  View out, cube, mask;
  int power;
};

// out = base + cube ⊙ Sᵀimage − (other_cube + 2 mask ⊙ Sᵀimage) ⊙ Sᵀother_image inside the bands' windows, summed over
// the axes along which `out` is broadcast, and 0 outside them. Only `cube` is required; without an image, Sᵀimage is 1.
// This is the adjoint, shear, unshear and every gradient of a mask.
struct Spread {
  Geometry geometry;
  View out, base, mask;   // of one dtype
  View cube, other_cube;  // of one dtype
  View image, other_image;
  int power;
};

// dual = (image − Φ cube) / (gram + penalty) and out = cube + Φᵀdual, for whole offsets. `gram` defaults to diag(ΦΦᵀ).
// Without an image this is the backward pass: dual = Φ cube / (gram + penalty) and out = cube − Φᵀdual.
struct Project {
  Geometry geometry;
  View out, dual, cube, image, mask, gram;
  Penalty penalty;
};

// dual ← (ΦΦᵀ + penalty)⁺ dual, for fractional offsets, where ΦΦᵀ is tridiagonal along the dispersion.
struct Solve {
  Geometry geometry;
  View dual, mask;
  Penalty penalty;
  double* gram;     // (masks, rows, cols, 2): the diagonal, and the coupling with the next pixel
  double* scratch;  // two for each element of `dual`
};

// out = cube with each band moved by its whole offset. What leaves at one end comes back at the other.
struct Roll {
  Geometry geometry;
  View out, cube;  // of one dtype, and as large as the detector
};

struct Launch {
  std::vector<Offset> offsets;
  int device;       // a CUDA device, or -1
  int64_t context;  // the CUDA stream, or the number of CPU threads
};

// Defined by cpu/physics/ in the CPU modules, and by cuda/physics.cu in the CUDA module.
void run(const Measure& job, const Launch& launch);
void run(const Spread& job, const Launch& launch);
void run(const Project& job, const Launch& launch);
void run(const Solve& job, const Launch& launch);
void run(const Roll& job, const Launch& launch);

}  // namespace cassi::physics
