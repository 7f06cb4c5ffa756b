// `pixel_gemm`: a dense layer whose tensors are both channels-last, towards x or y. A source of
// a few channels, too few to be cut into slices, may have any layout.
//
//   result[position, :] = bias + sum over the live taps t of  source[position(t), :] * w[t, :, :]
//
//   1. panels.h packs the weight: ahead of time, or in each thread, a block at a time.
//   2. parts.h groups the positions of a box by their live taps.
//   3. Each part is a GEMM from tensor to tensor. A position's channels are a row as they lie, so
//      nothing is staged, and no padding is multiplied. Meanwhile the next weights are fetched.
#include "cpu/conv/algorithm.h"
#include "cpu/conv/bias.h"
#include "cpu/conv/cost.h"
#include "cpu/conv/pixel_gemm/parts.h"
#include "cpu/conv/trim.h"

namespace tpe::cpu {
namespace {

using namespace machine::pixel_gemm;

// A task is a group, a block of its panels, and a box of positions. The boxes are innermost, so
// that a block is packed once, and threads share out the weights. But a source that is far larger
// than weights that are packed already is the one to read only once.
struct Blocking {
  explicit Blocking(const ConvPlan& whole) : plan(flattened(whole, 0)), panels(plan) {}

  double weight_bytes() const {
    return 1.0 * size_of(plan.number) * plan.groups * panels.count * panels.step();
  }

  ConvPlan plan;
  Panels panels;
  Tiling tiling;
  bool boxes_outermost = false;
  double cycles = 0;
};

// What all threads read.
template <class T>
struct Job {
  const Blocking& blocking;
  const Tiling& tiling;
  const ConvData& data;
  const T* packed;
  std::optional<PanelReader> reader;  // Unless the weight is packed.
  std::vector<T> bias;
};

template <class T>
class Worker {
 public:
  explicit Worker(const Job<T>& job)
      : job_(job),
        plan_(job.blocking.plan),
        panels_(job.blocking.panels),
        boxes_(job.tiling.count()),
        parts_(plan_, panels_),
        epilogue_(job.data.epilogue, true),
        // With one box, each slice is used once, so all take the same memory.
        own_step_(boxes_ > 1 ? panels_.step() : panels_.slice_size()),
        own_(job.packed ? 0 : ceil_div(panels_.count, panels_.blocks) * own_step_),
        result_(static_cast<T*>(panels_.to_y ? job.data.y : job.data.x)) {}

  void operator()(Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index blocks = plan_.groups * panels_.blocks;
      const Index block = job_.blocking.boxes_outermost ? task % blocks : task / boxes_;
      const Index box = job_.blocking.boxes_outermost ? task / blocks : task % boxes_;
      if (std::exchange(box_, box) != box) parts_.move_to(job_.tiling.box(box));
      run(block / panels_.blocks, block % panels_.blocks, std::exchange(block_, block) != block);
    }
  }

 private:
  void run(Index group, Index block, bool is_new) {
    group_ = group, first_ = panels_.first_panel(block), end_ = panels_.first_panel(block + 1);
    for (Index source = 0; source < panels_.sources; source += panels_.slice) {
      const Index slice = source / panels_.slice * panels_.slice_size();
      T* const own = own_.get() + (boxes_ > 1 ? slice : 0);
      for (Index panel = first_; is_new && job_.reader && panel < end_; ++panel) {
        job_.reader->read(job_.data.w, group, panel, source, own + (panel - first_) * own_step_);
      }
      const T* const weights =
          job_.packed ? job_.packed + (group * panels_.count + first_) * panels_.step() + slice
                      : own;
      ahead_ = is_new ? upcoming(source, weights) : Prefetch{};
      for (Part& part : parts_) multiply(part, source, weights);
    }
  }

  // The packed slice after this one, or the same share of the next block in the weight itself.
  Prefetch upcoming(Index source, const T* weights) {
    if (job_.blocking.weight_bytes() < kNearWeightBytes) return {};
    const Index columns = panels_.first_column(end_) - panels_.first_column(first_);
    double steps = 0;
    for (const Part& part : parts_) {
      Index depth = 0;
      for (const KRange& range : part.ranges) depth += range.length;
      steps += tile_steps(part.results.size(), columns, depth, plan_.number);
    }
    const Index size = (end_ - first_) * panels_.slice_size();
    if (steps == 0 || !(job_.packed || job_.reader->is_in_order())) return {};
    Prefetch ahead(job_.packed ? weights : job_.data.w, size * sizeof(T), steps);
    const Index skipped =
        job_.packed ? size : job_.reader->start(group_, end_) + source * panels_.taps * columns;
    ahead.next += skipped * sizeof(T), ahead.end += skipped * sizeof(T);
    return ahead;
  }

  // While `gemm` runs with no weights to wait for, it is the turn of the next rows' larger side.
  void fetch_rows(const Gemm<T>& gemm, const Part& part, Index first, Index end, Index columns) {
    const Index count = end - first, span = part.sources[end - 1] - part.sources[first];
    if (gemm.single_steps) {
      // The hardware does not follow a window over planes, and these steps have no room to fetch.
      const Index planes = lesser(panels_.sources, gemm.count);
      for (Index c = 0; c < planes && span <= count * panels_.taps; ++c) {
        const T* const last = gemm.a + part.sources[first] + gemm.ranges[gemm.count - 1 - c].a;
        for (Index at = 0; at < span; at += kCacheLine / sizeof(T)) __builtin_prefetch(last + at);
      }
      return;
    }
    if (ahead_.next < ahead_.end) return;
    const double steps = tile_steps(gemm.m, columns, panels_.taps * panels_.slice, plan_.number);
    if (panels_.slice > columns && span == (count - 1) * panels_.slice) {
      ahead_ = Prefetch(gemm.a + part.sources[first], count * panels_.slice * sizeof(T), steps);
    } else if (columns == part.step) {
      ahead_ = Prefetch(result_ + part.results[first], count * columns * sizeof(T), steps);
    }
  }

  void multiply(Part& part, Index source, const T* weights) {
    const bool is_last = source + panels_.slice >= panels_.sources;
    if (panels_.slice < panels_.sources) {
      for (KRange& range : part.ranges) range.length = panels_.depth(source);
    }
    Gemm<T> gemm{};
    gemm.a = static_cast<const T*>(panels_.to_y ? job_.data.x : job_.data.y) +
             (group_ * panels_.sources + source) * panels_.channel_stride;
    gemm.single_steps = panels_.channel_stride != 1;
    gemm.ranges = part.ranges.data(), gemm.count = part.ranges.size();
    gemm.b_step = panels_.width, gemm.add = source > 0, gemm.ahead = &ahead_;
    const Index first = group_ * panels_.results + panels_.first_column(first_);
    const Index columns = panels_.first_column(end_) - panels_.first_column(first_);
    const Index rows = part.results.size();
    const Index chunk = greater(kChunkBytes / sizeof(T) / columns / kChunkRows, 1) * kChunkRows;
    for (Index row = 0; row < rows; row += gemm.m) {
      gemm.m = 2 * (rows - row) < 3 * chunk ? rows - row : chunk;
      gemm.rows = &part.sources[row], gemm.c_rows = &part.results[row], gemm.b = weights;
      if (const Index next = row + gemm.m; next < rows)
        fetch_rows(gemm, part, next, lesser(next + chunk, rows), columns);
      for (Index panel = first_, channel = first; panel < end_; ++panel, channel += gemm.n) {
        gemm.n = panels_.columns(panel), gemm.c = result_ + channel;
        gemm.column_bias = job_.data.bias && source == 0 ? &job_.bias[channel] : nullptr;
        const Epilogue early = epilogue_.early.moved(channel * sizeof(T), channel * sizeof(T));
        gemm.epilogue = is_last ? &early : nullptr;
        math_kernels<T>().gemm(gemm);
        gemm.b += job_.packed ? panels_.step() : own_step_;
      }
      if (!is_last || epilogue_.late.is_idle()) continue;
      runs_.clear();
      for (Index i = 0; i < gemm.m; ++i) extend_runs(runs_, gemm.c_rows[i], 1, part.step);
      finish_pixels(epilogue_.late, plan_.number, result_, runs_.data(), runs_.size(), part.step,
                    first, columns);
    }
  }

  const Job<T>& job_;
  const ConvPlan& plan_;
  const Panels& panels_;
  const Index boxes_;
  Parts parts_;
  const SplitEpilogue epilogue_;
  const Index own_step_;
  Scratch<T> own_;
  T* const result_;
  std::vector<Run> runs_;
  Prefetch ahead_;
  Index box_ = -1, block_ = -1, group_ = 0, first_ = 0, end_ = 0;  // The last two are panels.
};

// No zero stands in for a term, so results that are not finite are right.
template <class T>
bool run(const Blocking& blocking, const ConvData& data, const void* packed) {
  const Index threads = threads_for(blocking.cycles);
  const Index blocks = blocking.plan.groups * blocking.panels.blocks;
  Tiling tiling = blocking.tiling;
  tiling.balance(blocks, threads);
  Job<T> job{blocking, tiling, data, static_cast<const T*>(packed)};
  if (!packed) job.reader.emplace(blocking.plan, blocking.panels);
  if (data.bias) {
    job.bias = read_bias<T>(blocking.plan, data.bias);
    job.bias.resize(job.bias.size() + kRowUnit);
  }
  parallel_workers(blocks * tiling.count(), threads, 1, [&] { return Worker<T>(job); });
  return true;
}

template <class T>
void pack(const Blocking& blocking, const void* weight, void* packed) {
  const Panels& panels = blocking.panels;
  const PanelReader reader(blocking.plan, panels);
  const Index count = blocking.plan.groups * panels.count;
  parallel(count, threads_for(count * panels.size / 2.0), [&](Index panel, Index end) {
    for (; panel < end; ++panel) {
      T* slice = static_cast<T*>(packed) + panel * panels.step();
      std::fill_n(slice, panels.step(), T{});
      for (Index source = 0; source < panels.sources; source += panels.slice) {
        reader.read(weight, panel / panels.count, panel % panels.count, source, slice);
        slice += panels.slice_size();
      }
    }
  });
}

bool applies(const ConvPlan& plan) {
  const bool to_y = plan.target == Target::kY;
  const Index sources = to_y ? plan.x_channels : plan.y_channels;
  double taps = 1, phases = 1;
  for (const ConvAxis* axis = plan.axes; axis != plan.axes + plan.rank; ++axis) {
    if (axis->mode != Mode::kConstant || axis->y_mode != Mode::kConstant) return false;
    taps *= axis->kernel, phases *= axis->stride;
  }
  return plan.target != Target::kW && size_of(plan.number) == sum_size(plan.number) &&
         plan.input_slope == 1 && (to_y ? plan.y_channel_stride : plan.x_channel_stride) == 1 &&
         ((to_y ? plan.x_channel_stride : plan.y_channel_stride) == 1 || sources <= kMostPlanes) &&
         std::max(taps, phases) <= kMostTaps && taps * sources <= kMostDepth;
}

double estimate(const Blocking& blocking, bool packed) {
  const ConvPlan& plan = blocking.plan;
  const Panels& panels = blocking.panels;
  // A box is cut wherever a tap starts or stops meeting the source.
  double parts = 1, results = 1;
  for (int a = 0; a < plan.rank; ++a) {
    const ConvAxis& axis = plan.axes[a];
    const Index size = axis.*target_size(plan.target), step = panels.to_y ? axis.stride : 1;
    const double boxes = ceil_div(size, step * blocking.tiling.size()[a]);
    const double dead = size * 1.0 * axis.kernel / step - live_pairs(axis);
    parts *= std::min<double>(size, boxes * step + std::clamp<double>(dead, 0, axis.kernel - 1));
    results *= size;
  }
  const double slices = ceil_div(panels.sources, panels.slice);
  const double taps = live_pairs(plan) / results;
  const ConvAxis& last = plan.axes[plan.rank - 1];
  const bool joins = !panels.to_y && last.dilation == 1 && last.y_stride == panels.slice;
  const double ranges =
      panels.channel_stride != 1 ? taps * panels.sources / 4 : taps / (joins ? last.kernel : 1);
  // A part loads its weights from the second-level cache, however few its positions.
  const double each_part =
      slices * (gemm_cycles(plan.number, results / parts, panels.results,
                            taps * panels.sources / slices, ranges, machine::gemm::kIndirectRows) +
                panels.count * kCallCycles) +
      taps * panels.sources * panels.vectors;
  const double bytes = blocking.weight_bytes();
  const double passes = bytes > kNearWeightBytes ? kStreamWait : 0;
  const double lists = blocking.tiling.count() > 1 ? plan.groups * panels.blocks : 1;
  const double source = 1.0 * size_of(plan.number) * plan.groups * panels.sources *
                        plan.total(panels.to_y ? &ConvAxis::x_size : &ConvAxis::y_size);
  const bool waits =
      slices > 1 && panels.slice * size_of(plan.number) <= kCacheLine && source >= kFarSourceBytes;
  return kSetupCycles + parts * plan.groups * kScale * each_part +
         waits * source * panels.blocks * kSlicedByteCycles +
         lists * (parts * kPartCycles + results * kPositionCycles) +
         bytes * passes * machine::kFarByteCycles +
         !packed * (bytes * kPackCycles + kRowCycles * panels.taps * panels.slice);
}

}  // namespace

std::optional<Schedule> schedule_pixel_gemm(const Request& request) {
  if (!applies(request.plan)) return {};
  Blocking blocking(request.plan);
  const ConvPlan& plan = blocking.plan;
  const Panels& panels = blocking.panels;
  Extents extent{}, unit{};
  for (int a = 0; a < plan.rank; ++a) {
    const ConvAxis& axis = plan.axes[a];
    extent[a] = panels.to_y ? ceil_div(axis.y_extent, axis.stride) : axis.x_size, unit[a] = 1;
  }
  const double size = size_of(plan.number);
  const double read = size * panels.slice * (panels.to_y ? 1 : plan.total(&ConvAxis::stride));
  const double whole = read * panels.sources / panels.slice;
  blocking.boxes_outermost = request.packed && panels.blocks > 1 &&
                             whole * volume(plan.rank, extent) > 2 * blocking.weight_bytes();
  blocking.tiling = Tiling(plan.rank, extent, {}, unit);
  blocking.tiling.fit(blocking.boxes_outermost
                          ? std::clamp(kBoxBytes / whole, kLeastPositions / 2, kMostPositions)
                          : std::clamp(kBoxBytes / read, kLeastPositions, kMostPositions));
  blocking.cycles = estimate(blocking, request.packed);

  const bool wide = plan.number == Number::kFloat64;
  Schedule schedule{blocking.cycles};
  schedule.run = [=,
                  packed = request.packed ? request.packed->data : nullptr](const ConvData& data) {
    return (wide ? run<double> : run<float>)(blocking, data, packed);
  };
  if (!request.packed) {
    schedule.thread_bytes = size * ceil_div(panels.count, panels.blocks) * panels.step();
    return schedule;
  }
  schedule.packed_bytes = static_cast<Index>(blocking.weight_bytes());
  schedule.pack = [=](const void* weight, void* to) {
    (wide ? pack<double> : pack<float>)(blocking, weight, to);
  };
  return schedule;
}

}  // namespace tpe::cpu
