// The operator that makes a run of layers in one call, as cpu/network/program.h describes.
#include <mutex>
#include <unordered_map>

#include "bindings/device/cpu_pass.h"
#include "bindings/frozen/packing.h"
#include "cpu/network/execute.h"
#include "cpu/network/relayout.h"

namespace tpe {
namespace {

using Tensors = std::vector<Tensor>;

// It holds no tensor. Its choices refer to the forms of the watches that it is kept for.
struct Plan {
  std::vector<cpu::Packed> forms;  // For each step.
  Indices serials;                 // For each convolution.
  std::optional<cpu::NetworkPlan> network;
};

// The plans of recent calls, by their code, their tensors' layouts and the selector's settings.
// Models that share a program, as a network's repeated blocks may, have one each.
class Plans {
 public:
  // Finds the plan whose weights are still the call's, and holds on to their forms.
  std::shared_ptr<const Plan> find(const Indices& key, const Tensors& tensors,
                                   std::vector<Packing>& packings) {
    std::unique_lock lock(mutex);
    const auto any = plans_.find(key);
    if (any == plans_.end()) return nullptr;
    const std::vector<std::shared_ptr<const Plan>> alike = any->second;
    lock.unlock();
    const Indices serials = hold(alike[0]->network->program, tensors, packings);
    for (const auto& plan : alike) {
      if (plan->serials == serials) return plan;
    }
    return nullptr;
  }

  void keep(const Indices& key, std::shared_ptr<const Plan> plan) {
    const std::lock_guard lock(mutex);
    steps_ += plan->forms.size();
    if (steps_ > kMostSteps) plans_.clear(), steps_ = plan->forms.size();
    plans_[key].push_back(std::move(plan));
  }

  static Indices hold(const cpu::Program& program, const Tensors& tensors,
                      std::vector<Packing>& packings) {
    const bool are_held = !packings.empty();
    for (const cpu::Step& step : program.steps) {
      if (step.kind == cpu::Step::kConv && !are_held) packings.emplace_back(tensors[step.weight]);
    }
    Indices serials;
    for (const Packing& packing : packings) serials.push_back(packing.serial());
    return serials;
  }

  std::mutex mutex;

 private:
  static constexpr size_t kMostSteps = 4096;

  struct Hash {
    size_t operator()(const Indices& key) const {
      return std::hash<std::string_view>{}(
          {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(Index)});
    }
  };

  std::unordered_map<Indices, std::vector<std::shared_ptr<const Plan>>, Hash> plans_;
  size_t steps_ = 0;
};

Plans& plans = *new Plans;
const bool kWatchesForks =
    platform::around_fork([] { plans.mutex.lock(); }, [] { plans.mutex.unlock(); });

// Also checks what may change without a tensor's layout.
Indices key_of(const Tensors& tensors, const Indices& code, const std::vector<double>& numbers) {
  Indices key;
  key.reserve(8 * tensors.size() + code.size() + numbers.size() + 8);
  key.assign({select::settings().changes.load(), select::settings().tunes.load(),
              torch::stable::get_num_threads(), cpu::forced_band_rows.load(), std::ssize(code),
              std::ssize(numbers)});
  key.insert(key.end(), code.begin(), code.end());
  for (double number : numbers) key.push_back(same_bits<Index>(number));
  for (const Tensor& tensor : tensors) {
    const std::optional<Number> number = number_of(dtype_of(tensor));
    if (!number || !tensor.is_cpu())
      fail("tensors must be floating-point CPU tensors, got type ", dtype_name(tensor));
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    key.push_back(4 * sizes.size() + static_cast<Index>(*number));
    double last = tensor.storage_offset();
    for (size_t a = 0; a < sizes.size(); ++a) {
      key.push_back(sizes[a]), key.push_back(strides[a]);
      last += (sizes[a] - 1.0) * strides[a];
    }
    Index bytes;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
    if ((last + 1) * size_of(*number) > bytes) checked_layout("a tensor", tensor);
  }
  return key;
}

Pass pass_of(const cpu::Program& program, Index index, const Tensors& tensors, const Tensor* input,
             const ConvLayouts& layouts, const ConvArguments& arguments) {
  const cpu::Step& step = program.steps[index];
  const auto bias =
      step.bias == cpu::Step::kNone ? std::nullopt : std::optional(tensors[step.bias]);
  return {arguments.output(),
          arguments,
          input,
          &tensors[step.weight],
          bias,
          false,
          layouts,
          program.values[step.input].number};
}

std::shared_ptr<const Plan> make_plan(const Tensors& tensors, const Indices& code,
                                      const std::vector<double>& numbers,
                                      std::vector<Packing>& packings) {
  std::vector<cpu::Value> given;
  for (const Tensor& tensor : tensors) given.push_back({layout_of(tensor), checked_number(tensor)});
  const cpu::Program program(code, numbers, std::move(given));
  const auto plan = std::make_shared<Plan>();
  plan->serials = Plans::hold(program, tensors, packings);
  plan->forms.resize(program.steps.size());
  auto packing = packings.begin();
  // Timing needs the operands, so under `tune()` each call of a layer asks the selector itself.
  const bool tunes = select::settings().tunes;
  plan->network.emplace(
      program,
      [&](Index index, const ConvLayouts& layouts, const ConvArguments& arguments,
          bool is_band) -> cpu::Choice {
        const cpu::Step& step = program.steps[index];
        const Pass pass = pass_of(program, index, tensors, nullptr, layouts, arguments);
        if (!is_band) plan->forms[index] = packing++->form_for(pass, step.input_slope);
        if (tunes) return nullptr;
        Fused fused{plan->forms[index], step.input_slope};
        fused.epilogue.activation = step.activation;
        const auto found = CpuPass(pass, Caller::kOurLayer, fused).select(false).candidate;
        return found->is_stock() ? nullptr : std::static_pointer_cast<const cpu::Candidate>(found);
      });
  return plan;
}

int32_t dtype_for(Number number) {
  const int32_t codes[] = {aoti_torch_dtype_float32(), aoti_torch_dtype_float64(),
                           aoti_torch_dtype_bfloat16(), aoti_torch_dtype_float16()};
  return codes[static_cast<int>(number)];
}

class Call {
 public:
  Call(const Plan& plan, const Tensors& tensors)
      : plan_(plan),
        network_(*plan.network),
        program_(network_.program),
        tensors_(tensors),
        device_(tensors[0]),
        buffer_(device_.allocate({{network_.buffer_bytes}, {1}}, aoti_torch_dtype_uint8())),
        execution_(network_, static_cast<char*>(buffer_.mutable_data_ptr())),
        apart_(program_.values.size()) {
    for (size_t i = 0; i < tensors.size(); ++i)
      execution_.addresses[i] = static_cast<char*>(readable(tensors[i]));
    Index value = program_.result_of(program_.steps.size());
    for (Index given : program_.copied) copy(given, value++);
  }

  Tensors run() {
    Tensors outputs;
    for (const cpu::Stage& stage : network_.stages) {
      const Index index = stage.end - 1, result = program_.result_of(index);
      const cpu::Step& step = program_.steps[index];
      const cpu::Value& value = program_.values[result];
      if (step.kind == cpu::Step::kConv && !network_.choices[index]) {
        hold(result, convolve_as_an_operator(stage));
      } else {
        if (step.is_output) hold(result, device_.allocate(value.layout, dtype_for(value.number)));
        execution_.run(stage);
      }
      if (step.is_output) outputs.push_back(*apart_[result]);
      std::erase_if(held_, [&](Index each) {
        return network_.last_reads[each] <= index && (apart_[each].reset(), true);
      });
    }
    return outputs;
  }

 private:
  void hold(Index value, const Tensor& tensor) {
    apart_[value] = tensor, held_.push_back(value);
    execution_.addresses[value] = static_cast<char*>(tensor.mutable_data_ptr());
  }

  void copy(Index given, Index to) {
    const cpu::Value& value = program_.values[to];
    const bool is_last = value.layout.strides[1] == 1;
    if (!has_strides_of(program_.values[given].layout, dense_layout(value.layout.sizes, !is_last)))
      return hold(to, copy_with_layout<Cpu>(tensors_[given], value.layout));
    hold(to, device_.allocate(value.layout, dtype_for(value.number)));
    cpu::relayout(value, is_last, execution_.addresses[to], execution_.addresses[given]);
  }

  Tensor convolve_as_an_operator(const cpu::Stage& stage) {
    const Index index = stage.begin;
    const cpu::Step& step = program_.steps[index];
    const auto& [layout, number] = program_.values[step.input];
    const Tensor input = step.input < program_.given ? tensors_[step.input]
                         : apart_[step.input]
                             ? *apart_[step.input]
                             : torch::stable::from_blob(
                                   execution_.addresses[step.input], layout.sizes, layout.strides,
                                   buffer_.device(), static_cast<ScalarType>(dtype_for(number)));
    const ConvLayouts layouts = program_.conv_layouts(index);
    const ConvArguments arguments = program_.conv_arguments(index);
    const Tensor weight = view_of(tensors_[step.weight], layouts.w);
    Pass pass = pass_of(program_, index, tensors_, &input, layouts, arguments);
    pass.second = &weight;
    char* const rows = static_cast<char*>(buffer_.mutable_data_ptr()) + stage.rows_at;
    const Fused fused{plan_.forms[index], step.input_slope, execution_.epilogues(index, rows)[0]};
    return Cpu::convolve(pass, fused).written;
  }

  const Plan& plan_;
  const cpu::NetworkPlan& network_;
  const cpu::Program& program_;
  const Tensors& tensors_;
  Cpu device_;
  const Tensor buffer_;
  cpu::Execution execution_;
  // The values that have tensors of their own, for as long as they are needed.
  std::vector<std::optional<Tensor>> apart_;
  Indices held_;
};

Tensors run_program(const Tensors& tensors, const Indices& code,
                    const std::vector<double>& numbers) {
  check(!tensors.empty(), "tensors must hold a program's input, got none");
  const Indices key = key_of(tensors, code, numbers);
  std::vector<Packing> packings;
  std::shared_ptr<const Plan> plan = plans.find(key, tensors, packings);
  if (!plan) plans.keep(key, plan = make_plan(tensors, code, numbers, packings));
  return Call(*plan, tensors).run();
}

void force_bands(int64_t rows) { cpu::forced_band_rows = rows; }

// For tests: the number of steps in each stage.
Indices stages_of(const Tensors& tensors, const Indices& code, const std::vector<double>& numbers) {
  key_of(tensors, code, numbers);
  std::vector<Packing> packings;
  const auto plan = make_plan(tensors, code, numbers, packings);
  Indices lengths;
  for (const cpu::Stage& stage : plan->network->stages) lengths.push_back(stage.end - stage.begin);
  return lengths;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_torch_pad_ext, library) {
  library.def("run_program(Tensor[] tensors, int[] code, float[] numbers) -> Tensor[]");
  library.def("stages_of(Tensor[] tensors, int[] code, float[] numbers) -> int[]");
  library.def("force_bands(int rows) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CPU, library) {
  library.impl("run_program", TORCH_BOX(&run_program));
  library.impl("stages_of", TORCH_BOX(&stages_of));
}

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CompositeExplicitAutograd, library) {
  library.impl("force_bands", TORCH_BOX(&force_bands));
}

}  // namespace tpe
