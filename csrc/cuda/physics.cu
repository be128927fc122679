// Launches the physics kernels on a CUDA stream. Nothing here allocates, copies or waits.
#include <cuda_runtime.h>

#include <algorithm>

#include "cuda/module.h"
#include "cuda/stencil_threads.cuh"
#include "cuda/threads.cuh"

namespace cassi::physics {
namespace {

constexpr int kBlock = 128;

struct Table {
  Offset offsets[cuda::kMaxBands];
};

// A block has kBlock consecutive pixels of one sample.
struct Grid {
  unsigned pixels, cols, blocks_per_sample;
};

template <typename Thread>
CASSI_SHARED void run_thread(const Thread& thread, const Table& table, Grid grid, unsigned block, unsigned lane) {
  const unsigned pixel = block % grid.blocks_per_sample * kBlock + lane;
  if (pixel >= grid.pixels) return;
  thread(table.offsets, block / grid.blocks_per_sample,
         Pixel{static_cast<int>(pixel / grid.cols), static_cast<int>(pixel % grid.cols)});
}

template <typename Thread>
__global__ void __launch_bounds__(kBlock, 4)
    kernel(const __grid_constant__ Thread thread, const __grid_constant__ Table table, Grid grid) {
  run_thread(thread, table, grid, blockIdx.x, threadIdx.x);
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    // Also where it is current already: a new thread has no context until then.
    check(cudaSetDevice(device));
  }

  ~OnDevice() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
};

template <typename Thread>
void start(const Thread& thread, const Launch& launch, int64_t samples, int rows, int cols) {
  static_assert(sizeof(Thread) + sizeof(Table) + sizeof(Grid) <= 4096);
  const int64_t pixels = int64_t{rows} * cols, per_sample = (pixels + kBlock - 1) / kBlock;
  if (samples == 0 || pixels == 0) return;
  require(launch.offsets.size() <= cuda::kMaxBands, "expected at most MAX_BANDS bands");
  require(pixels <= INT32_MAX && samples <= INT32_MAX / per_sample, "expected under 2^31 pixels and blocks");
  Table table{};
  std::copy(launch.offsets.begin(), launch.offsets.end(), table.offsets);
  const Grid grid{static_cast<unsigned>(pixels), static_cast<unsigned>(cols), static_cast<unsigned>(per_sample)};
  const unsigned blocks = samples * per_sample;

  if (launch.device < 0) {  // the same threads in turn, which lets them be tested where there is no GPU
    for (unsigned block = 0; block < blocks; ++block)
      for (unsigned lane = 0; lane < kBlock; ++lane) run_thread(thread, table, grid, block, lane);
    return;
  }
  const OnDevice guard(launch.device);
  kernel<<<blocks, kBlock, 0, reinterpret_cast<cudaStream_t>(launch.context)>>>(thread, table, grid);
  check(cudaGetLastError());
}

// Calls `then` with a value of the dtype.
template <typename Then>
void with_type(DType dtype, Then then) {
  if (dtype == DType::kFloat16) return then(__half{});
  if (dtype == DType::kBFloat16) return then(__nv_bfloat16{});
  then(float{});
}

// The same for two dtypes, which are equal unless the second is float32.
template <typename Then>
void with_types(DType first, DType second, Then then) {
  with_type(first, [&](auto value) { first == second ? then(value, value) : then(value, float{}); });
}

// The same where either of the two may be float32.
template <typename Then>
void with_either_type(DType first, DType second, Then then) {
  if (first != DType::kFloat32) return with_types(first, second, then);
  with_type(second, [&](auto value) { then(float{}, value); });
}

}  // namespace

void run(const Measure& given, const Launch& launch) {
  Measure job = given;
  if (job.cube.dtype == DType::kFloat32) std::swap(job.cube, job.mask);  // they are only multiplied
  int taps = 1;
  for (const Offset offset : launch.offsets) taps = std::max(taps, offset.taps());
  with_types(job.cube.dtype, job.mask.dtype, [&](auto cube, auto mask) {
    start(MeasureThread<decltype(cube), decltype(mask)>{job, taps}, launch, job.out.batch, job.out.rows, job.out.cols);
  });
}

void run(const Spread& job, const Launch& launch) {
  with_either_type(job.cube.dtype, job.out.dtype, [&](auto cube, auto out) {
    start(SpreadThread<decltype(cube), decltype(out)>{job}, launch, job.out.batch, job.out.rows, job.out.cols);
  });
}

void run(const Project& job, const Launch& launch) {
  with_types(job.cube.dtype, job.mask.dtype, [&](auto cube, auto mask) {
    const ProjectThread<decltype(cube), decltype(mask)> thread(job, launch.offsets.data());
    start(thread, launch, job.dual.batch, job.dual.rows, job.dual.cols);
  });
}

void run(const Solve& job, const Launch& launch) {
  with_type(job.mask.dtype, [&](auto mask) {
    start(GramThread<decltype(mask)>{job}, launch, job.mask.batch, job.dual.rows, job.dual.cols);
  });
  start(LineThread{job}, launch, job.dual.batch, 1, line_count(job.geometry));
}

void run(const Roll& job, const Launch& launch) {
  with_type(job.cube.dtype, [&](auto cube) {
    start(RollThread<decltype(cube)>{job}, launch, job.out.batch, job.out.rows, job.out.cols);
  });
}

void run(const ProjectShots& job, const Launch& launch) {
  with_type(job.cube.dtype, [&](auto cube) {
    with_shots<4>(job.shots, [&](auto shots) {
      const ShotsThread<decltype(cube), decltype(shots)::value> thread{job};
      start(thread, launch, job.dual.batch, job.dual.rows, job.dual.cols);
    });
  });
}

void run(const Scatter& given, const Launch& launch) {
  Scatter job = given;
  if (job.mask && job.cube.dtype == DType::kFloat32) std::swap(job.cube, job.mask);
  with_types(job.cube.dtype, job.mask.dtype, [&](auto cube, auto mask) {
    start(ScatterThread<decltype(cube), decltype(mask)>{job}, launch, job.out.batch, job.out.rows, job.out.cols);
  });
}

void run(const Gather& job, const Launch& launch) {
  with_either_type(job.cube.dtype, job.out.dtype, [&](auto cube, auto out) {
    start(GatherThread<decltype(cube), decltype(out)>{job}, launch, job.out.batch, job.out.rows, job.out.cols);
  });
}

}  // namespace cassi::physics

std::string cassi::cuda::problem(int device) {
  try {
    const physics::OnDevice guard(device);
    cudaFuncAttributes attributes;
    physics::check(cudaFuncGetAttributes(&attributes, physics::kernel<physics::LineThread>));
    return "";
  } catch (const std::runtime_error& error) {
    cudaGetLastError();  // clears it
    return error.what();
  }
}
