// A fused operation as a schedule of row steps. cassi_fast/ops/fused/schedule.py makes it; kinds/ defines the steps.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/tensor.h"

namespace cassi::fused {

// Where the latest rows of an image lie in a thread's workspace, counted in rows of one channel at its level.
struct Ring {
  int level = 0;  // how often the finest size is halved
  int channels = 0;
  int offset = 0;
  int depth = 1;   // image rows kept
  int slot = 0;    // from one image row to the next
  int mover = -1;  // a load or store whose tensor the steps may use instead, which saves the copy
  int first = 0;   // the first channel there
  int turn = 0;    // row y is in slot (y + turn) % depth
};

// One of the call's tensors, taken as (batch, outputs, inputs, rows, columns).
struct WeightShape {
  int tensor = -1;
  int outputs = 0, inputs = 1, rows = 1, columns = 1;
};

struct Step {
  std::string kind;
  int level = 0;
  int lag = 0;     // row y is made at tick (y << level) + lag
  int margin = 0;  // finest rows needed beyond those that a task owns
  int halo = 0;    // and finest columns
  int ahead = 0;   // finest rows below its own that it may do at once
  Ring out;
  std::vector<Ring> in;
  int image = -1;            // the tensor that a load or store moves
  WeightShape weight, bias;  // a reduction's result is its weight
  int groups = 1;
  float factor = 1;
  bool transposed = false, mean = false, per_sample = false;
  bool padded = false;  // a later step reads left and right of the row
  bool narrow = false;  // it may round as bfloat16 does
};

struct Plan {
  std::vector<Step> steps;
  int levels = 1;
};

struct Extent {
  int64_t batch, height, width;  // at the finest level
};

using Tensors = std::vector<std::optional<Tensor>>;

// With `seconds`, adds the first thread's time in each step to it.
void run(const Plan& plan, const Tensors& tensors, Extent extent, int threads, double* seconds);

// Independent multiply-adds on every thread, to measure the processor's limit. Returns how many it did,
// which is none if they are to be `narrow` and it has no bfloat16 products.
double multiply_adds(int64_t rounds, int threads, bool narrow);

}  // namespace cassi::fused
