// Runs a plan. Each thread streams its rows of a column tile through rings that stay in its second-level cache.
// The split depends only on the sizes and the thread count, so results repeat bit for bit.
#include <chrono>
#include <climits>

#include "cpu/fused/kinds.h"
#include "cpu/fused/lanes.h"
#include "cpu/fused/memory.h"
#include "cpu/fused/operands.h"

namespace cassi::fused {
namespace {

constexpr int kMostLevels = 16;
constexpr Index kWidestTile = 512;  // bounds the rings; narrower tiles lose more to their halos than the cache returns
constexpr Index kLeastFloatsPerThread = 50'000;  // less work is not worth waking a thread for
constexpr Index kLeastPixelsToPrefetch = 8192;   // smaller images are in the cache already

constexpr Index kCacheWay = 1024;  // floats; channels so far apart evict each other from the first-level cache

const Ring& moved(const Step& step) { return step.out.channels ? step.out : step.in[0]; }

// A step with its tensors.
struct Bound {
  const Step* step;
  Kind kind;
  Batched weight, bias, image;
  Index sums = 0, sums_size = 0;  // a reduction's place among the running sums
  bool copies = false;            // a load or store whose tensor the steps should not use themselves
  Index kept = 0;                 // the step's place in a thread's memory
};

// A rectangle of one sample, at the finest level.
struct Task {
  Index sample;
  int top, bottom, left, right;
  bool is_first;  // of its thread
};

struct Scheduled {
  Work work;
  int first_tick, last_tick;
  bool needless;  // a load or store whose tensor the other steps use themselves

  // The row that the step makes at a tick, or -1.
  int row_at(int tick) const {
    const Step& step = *work.step;
    const bool idle = tick < first_tick || tick > last_tick || (tick - step.lag) & ((1 << step.level) - 1);
    return idle ? -1 : (tick - step.lag) >> step.level;
  }

  // How many ticks' work the step does at this one.
  int ticks_done_at(int tick) const {
    const int ticks = work.step->ahead + (1 << work.step->level);
    return work.step->ahead && row_at(tick) >= 0 && (tick - first_tick) % ticks == 0 ? ticks : 1;
  }

  PrefetchList::Line* list_lines(int tick, PrefetchList::Line* list) const {
    const Strided image = work.image;
    const int y = row_at(tick), channels = moved(*work.step).channels;
    if (y < 0 || image.row == 0) return list;
    const bool loads = work.out.channels > 0;
    const Index begin = loads ? 0 : work.owned_begin, end = loads ? work.out.width : work.owned_end;
    const auto add = [&](const float* first, Index floats) {
      for (Index x = 0; x < floats; x += PrefetchList::kLineFloats) *list++ = first + x;
    };
    if (image.column == 1)
      for (int c = 0; c < channels; ++c) add(image.data + c * image.output + y * image.row + begin, end - begin);
    else if (image.output == 1 && image.column == channels)
      add(image.data + y * image.row, end * channels);
    return list;
  }
};

class Call {
 public:
  Call(const Plan& plan, const Tensors& tensors, Extent extent, int threads)
      : plan_(plan), extent_(extent), team_(threads), unit_(1 << (plan.levels - 1)) {
    require(plan.levels <= kMostLevels && threads > 0, "expected at most 16 levels and at least one thread");
    require(extent.batch > 0 && extent.height > 0 && extent.width > 0, "expected a non-empty image");
    require(std::max(extent.height, extent.width) < INT_MAX / 2, "expected fewer than 2^30 rows and columns");
    require(extent.height % unit_ == 0 && extent.width % unit_ == 0, "expected sizes that can be halved");
    bind(tensors);
    choose_tiles();
    strips_ = extent.batch * tiles_ * (extent.height / unit_);
    Index floats = 0;
    for (const Step& step : plan.steps) floats += step.out.channels * (extent.height * extent.width >> 2 * step.level);
    threads_ = std::min({Index{threads}, strips_, 1 + floats * extent.batch / kLeastFloatsPerThread});
    lay_out_memory();
  }

  void run(double* seconds) {
    memory_ = workspace(threads_ * thread_size_ + sums_size_);
    std::vector<Scheduled> schedules(threads_ * steps_.size());
    // A smaller team than torch's would make OpenMP stop threads and start them again, so the spare ones idle.
#pragma omp parallel num_threads(threads_ > 1 ? team_ : 1)
    {
#pragma omp for schedule(static, 1)
      for (int thread = 0; thread < threads_; ++thread)
        run_share(thread, &schedules[thread * steps_.size()], thread ? nullptr : seconds);
      if (sums_size_) {
#pragma omp for schedule(static, 1) nowait
        for (size_t i = 0; i < steps_.size(); ++i)
          if (steps_[i].sums_size) finish(steps_[i]);
      }
    }
  }

 private:
  void bind(const Tensors& tensors) {
    for (const Step& step : plan_.steps) {
      const bool is_result = step.out.channels == 0;
      steps_.push_back(Bound{&step, kind_of(step), weight_operand(tensors, step.weight, extent_),
                             weight_operand(tensors, step.bias, extent_),
                             image_operand(tensors, step.image, moved(step), extent_)});
      if (is_result) require_contiguous(checked(tensors, std::max(step.image, step.weight.tensor)));
      halo_ = std::max(halo_, (step.halo + unit_ - 1) / unit_ * unit_);
      most_ticks_ = std::max(most_ticks_, step.ahead + (1 << step.level));
      padding_ = std::max(padding_, whole_vectors(step.weight.columns / 2));
      const Ring& ring = step.out;
      Index& rows = ring_rows_[ring.level];
      rows = std::max(rows, ring.offset + Index{ring.depth - 1} * ring.slot + ring.channels);
    }
    for (const Bound& bound : steps_) {
      const Step& step = *bound.step;
      if (step.in.empty() || std::min(step.in[0].channels, step.out.channels) <= 8 * step.groups) continue;
      if (bound.kind.walks_channels || bound.kind.run == convolve) keep_apart(step.in[0]);
      if (bound.kind.walks_channels) keep_apart(step.in.back()), keep_apart(step.out);
    }
  }

  // For a step that comes back to the same pixels of many channels.
  void keep_apart(const Ring& ring) {
    if (ring.mover >= 0) steps_[ring.mover].copies = steps_[ring.mover].image.first.output % kCacheWay == 0;
  }

  // Tiles are placed so that, with their halos, all but the last are `window_` wide.
  int tile_edge(Index tile) const {
    return tile == 0 ? 0 : tile == tiles_ ? extent_.width : tile * (window_ - 2 * halo_) + halo_;
  }

  void choose_tiles() {
    tiles_ = 4 * halo_ > kWidestTile ? 1 : (extent_.width + kWidestTile - 1) / kWidestTile;
    const Index columns = extent_.width + 2 * halo_ * (tiles_ - 1), grain = std::max(32, unit_);
    window_ = std::min(extent_.width, (columns + tiles_ * grain - 1) / (tiles_ * grain) * grain);
    while (tiles_ > 1 && tile_edge(tiles_ - 1) + halo_ >= extent_.width) --tiles_;
  }

  // Neighbouring rows share their padding.
  Index ring_pitch(Index width) const { return pitch_for(width + padding_); }

  void lay_out_memory() {
    thread_size_ = padding_ + ring_pitch(window_) + 4 * kLanes;  // the row of zeros
    for (int level = 0; level < plan_.levels; ++level) {
      level_start_[level] = thread_size_ + padding_;
      // Strided steps read past the end.
      thread_size_ += padding_ + ring_rows_[level] * ring_pitch(window_ >> level) + 4 * kLanes;
    }
    lines_start_ = thread_size_;
    thread_size_ += whole_vectors(PrefetchList::kMostPerRound * sizeof(PrefetchList::Line) / sizeof(float));
    for (const Step& step : plan_.steps)
      if (step.image >= 0) {
        const Index lines = (window_ >> step.level) / PrefetchList::kLineFloats + 2;
        thread_size_ +=
            whole_vectors(most_ticks_ * moved(step).channels * lines * sizeof(PrefetchList::Line) / sizeof(float));
      }
    Index scratch = 0;
    for (Bound& bound : steps_) {
      if (!bound.kind.memory) continue;
      const Memory needed = bound.kind.memory(*bound.step, window_ >> bound.step->level);
      scratch = std::max(scratch, needed.scratch);
      bound.kept = thread_size_;
      thread_size_ += needed.kept;
      bound.sums = sums_size_, bound.sums_size = needed.sums;
      sums_size_ += needed.sums * (bound.step->per_sample ? threads_ + extent_.batch - 1 : threads_);
    }
    scratch_start_ = thread_size_;
    thread_size_ += scratch;
  }

  // Threads take consecutive runs of strips, ordered by sample, row band and tile, so thread + sample is unique.
  Index first_strip(Index thread) const { return strips_ / threads_ * thread + std::min(thread, strips_ % threads_); }

  float* sums(const Bound& bound, Index thread, Index sample) const {
    return memory_ + threads_ * thread_size_ + bound.sums +
           (bound.step->per_sample ? thread + sample : thread) * bound.sums_size;
  }

  Index strips_per_sample() const { return strips_ / extent_.batch; }

  void run_share(int thread, Scheduled* schedule, double* seconds) const {
    std::fill_n(memory_ + thread * thread_size_, level_start_[0], 0.f);
    const Index begin = first_strip(thread), end = first_strip(thread + 1), each = strips_per_sample();
    bool is_first = true;
    for (Index sample = begin / each; sample * each < end; ++sample) {
      for (const Bound& bound : steps_)
        if (bound.step->per_sample || sample == begin / each)
          std::fill_n(sums(bound, thread, sample), bound.sums_size, 0.f);
      for (Index tile = 0; tile < tiles_; ++tile) {
        const auto row = [&](Index strip) -> int {
          return (std::clamp<Index>(strip - sample * each, 0, each) + tiles_ - 1 - tile) / tiles_ * unit_;
        };
        const Task task{sample, row(begin), row(end), tile_edge(tile), tile_edge(tile + 1), is_first};
        if (task.top < task.bottom) run_task(task, thread, schedule, seconds), is_first = false;
      }
    }
  }

  Scheduled prepare(const Bound& bound, const Task& task, int thread) const {
    float* const memory = memory_ + thread * thread_size_;
    const int left = std::max(0, task.left - halo_), right = std::min<Index>(extent_.width, task.right + halo_);
    // Steps read and write whole vectors of their coarsest rows, which must not run past the end of a tensor's.
    const auto in_tensor = [&](const Ring& ring) {
      if (ring.mover < 0 || (right - left) % (unit_ * kLanes)) return false;
      const Bound& mover = steps_[ring.mover];
      return !mover.copies && mover.image.first.column == 1 &&
             (mover.step->out.channels || right - left == task.right - task.left);
    };
    const auto rows = [&](const Ring& ring) {
      const int width = (right - left) >> ring.level, height = ring.channels ? extent_.height >> ring.level : 0;
      const Index pitch = ring_pitch(width);
      float* const base = memory + level_start_[ring.level] + ring.offset * pitch;
      Rows rows{base, memory + padding_, pitch, ring.slot * pitch, ring.depth, height, width, ring.channels, ring.turn};
      if (in_tensor(ring)) {
        const Strided image = steps_[ring.mover].image.sample(task.sample);
        rows.base = image.data + ring.first * image.output + (left >> ring.level);
        rows.pitch = image.output, rows.slot = image.row, rows.depth = height, rows.turn = 0;
      }
      return rows;
    };
    const Step& step = *bound.step;
    const int level = step.level;
    Work work;
    work.step = &step;
    work.out = rows(step.out);
    work.a = rows(step.in.size() > 0 ? step.in[0] : Ring{});
    work.b = rows(step.in.size() > 1 ? step.in[1] : Ring{});
    work.weight = bound.weight.sample(task.sample);
    work.has_new_weight = task.is_first || bound.weight.batch_stride != 0;
    work.bias = bound.bias.sample(task.sample);
    work.image = bound.image.sample(task.sample);
    work.image.data += (left >> level) * work.image.column;
    work.owned_begin = (task.left - left) >> level;
    work.owned_end = (task.right - left) >> level;
    work.at_left = left == 0;
    work.at_right = right == extent_.width;
    work.pixels = pixels(level);
    work.sums = sums(bound, thread, task.sample);
    work.kept = memory + bound.kept;
    work.scratch = memory + scratch_start_;
    const int top = std::max(0, task.top - step.margin),
              bottom = std::min<Index>(extent_.height, task.bottom + step.margin);
    work.first_row = top >> level, work.end_row = bottom >> level;
    const bool needless = in_tensor(moved(step)) && &steps_[moved(step).mover] == &bound;
    return {work, top + step.lag, bottom - (1 << level) + step.lag, needless};
  }

  float pixels(int level) const { return (extent_.height >> level) * (extent_.width >> level); }

  void run_task(const Task& task, int thread, Scheduled* schedule, double* seconds) const {
    using Clock = std::chrono::steady_clock;
    PrefetchList prefetch;
    int first = INT_MAX, last = INT_MIN;
    for (size_t i = 0; i < steps_.size(); ++i) {
      schedule[i] = prepare(steps_[i], task, thread);
      schedule[i].work.prefetch = &prefetch;
      first = std::min(first, schedule[i].first_tick), last = std::max(last, schedule[i].last_tick);
    }
    auto* const lines = reinterpret_cast<PrefetchList::Line*>(memory_ + thread * thread_size_ + lines_start_);
    int listed = extent_.batch * extent_.height * extent_.width < kLeastPixelsToPrefetch ? INT_MAX : first;
    for (int tick = first; tick <= last; ++tick) {
      int horizon = tick;
      for (size_t i = 0; i < steps_.size(); ++i) horizon = std::max(horizon, tick + schedule[i].ticks_done_at(tick));
      if (listed < horizon) {
        prefetch.finish();
        auto* end = lines;
        for (; listed < horizon; ++listed)
          for (size_t i = 0; i < steps_.size(); ++i) end = schedule[i].list_lines(listed + 1, end);
        prefetch.start(lines, end);
      }
      for (size_t i = 0; i < steps_.size(); ++i) {
        const Work& work = schedule[i].work;
        const Step& step = *work.step;
        const int y = schedule[i].row_at(tick);
        if (y < 0 || schedule[i].needless) continue;
        const auto start = seconds ? Clock::now() : Clock::time_point{};
        steps_[i].kind.run(work, y);
        if (step.padded) pad(work, y, padding_);
        if (seconds) seconds[i] += std::chrono::duration<double>(Clock::now() - start).count();
      }
    }
  }

  void finish(const Bound& bound) const {
    const Step& step = *bound.step;
    const Index samples = step.per_sample ? extent_.batch : 1, each = strips_ / samples;
    Index thread = 0;
    for (Index sample = 0; sample < samples; ++sample) {
      while (first_strip(thread + 1) <= sample * each) ++thread;
      float* const total = sums(bound, thread, sample);
      for (Index other = thread + 1; first_strip(other) < (sample + 1) * each; ++other) {
        const float* const part = sums(bound, other, sample);
        for (Index i = 0; i < bound.sums_size; i += kLanes) store(total + i, load(total + i) + load(part + i));
      }
      bound.kind.write(step, total, step.mean ? 1 / pixels(step.level) : 1, bound.weight.sample(sample).data);
    }
  }

  const Plan& plan_;
  const Extent extent_;
  const int team_;
  const int unit_;          // finest pixels along one of the coarsest
  int halo_ = 0;            // finest columns that a task computes beyond those that it owns
  int most_ticks_ = 1;      // that a step works for at once
  Index padding_ = kLanes;  // zeros on either side of a padded row
  std::vector<Bound> steps_;
  Index ring_rows_[kMostLevels] = {}, level_start_[kMostLevels] = {};
  Index tiles_, window_, strips_, threads_;  // a strip is `unit_` rows of one tile
  Index thread_size_, lines_start_, scratch_start_, sums_size_ = 0;
  float* memory_ = nullptr;
};

}  // namespace

void run(const Plan& plan, const Tensors& tensors, Extent extent, int threads, double* seconds) {
  Call(plan, tensors, extent, threads).run(seconds);
}

}  // namespace cassi::fused
