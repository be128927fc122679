// The physics kernels, with operands that bindings/physics.cpp has checked. Detector images are float32.
// S sums the shifted bands, so that Φx = S(mask ⊙ x).
#pragma once

#include <vector>

#include "physics/geometry.h"
#include "physics/stencil.h"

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

constexpr int kMaxShots = 16;

// `Project` for several shots with the same whole offsets, whose ΦΦᵀ has a block for each detector pixel.
struct ProjectShots {
  Geometry geometry;
  View out, cube;    // of one dtype, in the scene's layout
  View dual, image;  // contiguous, with a plane for each shot
  Penalty penalty;
  int shots;
  View masks[kMaxShots];  // float32
};

// out = the sum over the bands of cube ⊙ mask, each filtered by its stencil. The mask is optional.
struct Scatter {
  Geometry geometry;  // of the scene, which has no offsets
  View out, cube, mask;
  Stencil stencil;
};

// out = base + cube ⊙ the transpose of that sum at `image`, summed over the axes along which `out` is broadcast. The
// base and the cube are optional.
struct Gather {
  Geometry geometry;  // likewise
  View out, base;     // of one dtype
  View cube, image;   // the image is contiguous
  Stencil stencil;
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
void run(const ProjectShots& job, const Launch& launch);
void run(const Scatter& job, const Launch& launch);
void run(const Gather& job, const Launch& launch);

}  // namespace cassi::physics
