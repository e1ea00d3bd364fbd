// The memory, copies and kernels of the simulated device. __init__.py says what it models.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/native_dropout_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <set>

namespace {
using at::Tensor;
using c10::IValue;
constexpr auto kSim = c10::DeviceType::PrivateUse1;
using Guard = c10::impl::FakeGuardImpl<kSim>;
const c10::DispatchKeySet kCpu(c10::DispatchKey::CPU);

struct Copy {
  Tensor values, target;
};

struct State {
  std::recursive_mutex mutex;
  std::map<std::string, int64_t> numbers;
  std::map<const char*, size_t> sizes, pinned;
  // The non-blocking copies to the host that have not landed, oldest first.
  std::deque<Copy> copies;
  std::map<int, at::Generator> generators;
};
// It is never destroyed, since tensors may be freed after static destructors have run.
State& state = *new State;
#define LOCKED std::lock_guard<std::recursive_mutex> lock(state.mutex)

// Memory

void* poisoned(size_t bytes) {
  // All bits set is NaN as a float and -1 as an integer, so memory that is read too early shows.
  return std::memset(c10::alloc_cpu(bytes + 1), 0xFF, bytes);
}

void free_on_device(void* data) {
  LOCKED;
  state.numbers["bytes"] -= state.sizes.extract(static_cast<char*>(data)).mapped();
  c10::free_cpu(data);
}

void free_pinned(void* data) {
  LOCKED;
  state.pinned.erase(static_cast<char*>(data));
  c10::free_cpu(data);
}

struct Allocator : c10::Allocator {
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

struct DeviceAllocator : Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    LOCKED;
    auto& numbers = state.numbers;
    int64_t total = numbers["bytes"] + bytes;
    TORCH_CHECK_WITH(OutOfMemoryError, !numbers["limit"] || total <= numbers["limit"],
                     "sim out of memory. Tried to allocate ", bytes, " bytes.");
    numbers["bytes"] = total;
    numbers["peak"] = std::max(numbers["peak"], total);
    void* data = poisoned(bytes);
    state.sizes[static_cast<char*>(data)] = bytes;
    return {data, data, &free_on_device, Guard().getDevice()};
  }
} device_allocator;

struct PinnedAllocator : Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    LOCKED;
    void* data = poisoned(bytes);
    state.pinned[static_cast<char*>(data)] = bytes;
    return {data, data, &free_pinned, c10::kCPU};
  }
} pinned_allocator;

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    LOCKED;
    return state.pinned.count(static_cast<const char*>(data));
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    c10::DeviceGuard guard(storage.device());
    auto data = device_allocator.allocate(bytes);
    std::memcpy(data.get(), storage.data(), std::min(bytes, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(bytes);
  }
} hooks;

c10::DispatchKeySet keys() { return c10::DispatchKeySet(c10::DispatchKey::PrivateUse1); }

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device> device, std::optional<bool>,
             std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  auto type = c10::dtype_or_default(dtype);
  return at::detail::empty_generic(size, &device_allocator, keys(), type, format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                     std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                     std::optional<at::Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(*device);
  auto type = c10::dtype_or_default(dtype);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, keys(), type);
}

const Tensor& resize(const Tensor& tensor, c10::IntArrayRef size,
                     std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() == size && !format) return tensor;
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_contiguous(size);
  if (format) impl->empty_tensor_restride(*format);
  size_t bytes = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (bytes > tensor.storage().nbytes()) hooks.resizePrivateUse1Bytes(tensor.storage(), bytes);
  return tensor;
}

// A CPU tensor over the same memory, which the CPU's kernels can work on.
Tensor on_host(const Tensor& tensor) {
  c10::DataPtr data(tensor.storage().mutable_data(), c10::kCPU);
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(data),
                       c10::GetCPUAllocator(), /*resizable=*/true);
  auto alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), kCpu, tensor.dtype());
  auto* impl = alias.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}

// Copies and waits

void land(int64_t count) {
  LOCKED;
  for (auto& landed = state.numbers["landed"]; landed < count; ++landed) {
    on_host(state.copies.front().target).copy_(state.copies.front().values);
    state.copies.pop_front();
  }
}

void wait() {
  LOCKED;
  auto& numbers = state.numbers;
  ++numbers["waits"];
  TORCH_CHECK(!numbers["broken"], "sim error: device-side assert triggered");
  land(numbers["sent"]);
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  LOCKED;
  if (source.is_cpu() != target.is_cpu() && source.numel()) {
    // As on CUDA, a copy to the host leaves the host free only if its memory is pinned.
    if (non_blocking && target.is_cpu() && hooks.isPinnedPtr(target.storage().data())) {
      state.copies.push_back({on_host(source).clone(), target});
      ++state.numbers["sent"];
      return target;
    }
    if (!non_blocking || target.is_cpu()) wait();
  }
  if (target.is_cpu()) state.numbers["bytes to host"] += source.nbytes();
  on_host(target).copy_(on_host(source));
  return target;
}

// Kernels

at::Generator generator(int64_t index) {
  LOCKED;
  return state.generators.try_emplace(index, at::detail::createCPUGenerator()).first->second;
}

// The host must know the result of these before it can go on.
const std::set<std::string> kWaiting = {
    "aten::_local_scalar_dense", "aten::nonzero",           "aten::masked_select",
    "aten::equal",               "aten::_unique2",          "aten::unique_consecutive",
    "aten::_ctc_loss",           "aten::_ctc_loss_backward"};

template <class Change>
IValue map_tensors(const IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  size_t first = stack->size() - schema.arguments().size();
  std::optional<at::Device> device;
  std::vector<std::pair<Tensor, Tensor>> pairs;
  bool mixed = false;
  for (size_t i = first; i < stack->size(); ++i) {
    const auto& argument = schema.arguments()[i - first];
    // CUDA takes indexes and single numbers from the host, but a fused optimizer takes nothing.
    bool any_size = argument.name() == "indices";
    bool no_size = name.starts_with("aten::_fused") || argument.alias_info();
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& tensor) {
      if (tensor.is_cpu()) {
        mixed |= !any_size && (tensor.dim() || no_size);
        return tensor;
      }
      mixed |= device && device != tensor.device();
      device = tensor.device();
      for (auto& [given, alias] : pairs)
        if (given.is_same(tensor)) return alias;
      return pairs.emplace_back(tensor, on_host(tensor)).second;
    });
  }
  TORCH_CHECK(!mixed, "Expected all tensors to be on the same device, in ", name);
  for (size_t i = first; i < stack->size(); ++i) {
    auto& value = (*stack)[i];
    if (value.isDevice()) {
      device = value.toDevice();
      value = at::Device(c10::kCPU);
    }
  }
  c10::DeviceGuard guard(*device);
  for (size_t i = first; i < stack->size(); ++i)
    if (schema.arguments()[i - first].name() == "generator" && (*stack)[i].isNone())
      (*stack)[i] = generator(guard.current_device().index());
  if (kWaiting.count(name)) wait();
  {
    LOCKED;
    ++state.numbers["kernels"];
  }

  try {
    op.redispatchBoxed(kCpu, stack);
  } catch (const c10::Error& error) {
    // CUDA checks a range only in the kernel, whose assertion leaves the device unusable.
    std::string text = error.what_without_backtrace();
    if (text.find("out of ") == text.npos && text.find("between 0 and 1") == text.npos) throw;
    {
      LOCKED;
      state.numbers["broken"] = 1;
    }
    wait();
  }

  for (auto& [given, alias] : pairs)
    if (given.sizes() != alias.sizes()) {
      auto values = alias.clone();
      on_host(resize(given, values.sizes(), {})).copy_(values);
    }
  for (size_t i = first; i < stack->size(); ++i)
    (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& result) {
      for (auto& [given, alias] : pairs)
        if (alias.is_same(result)) return given;
      auto dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
      auto moved = empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, device, {});
      on_host(moved).copy_(dense);
      return moved;
    });
}

// These only change sizes and strides, so the CPU's kernel takes the device's tensor as it is.
void run_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(kCpu, stack);
}

int64_t get_number(std::string name) {
  LOCKED;
  return state.numbers[name];
}

void set_number(std::string name, int64_t value) {
  LOCKED;
  state.numbers[name] = value;
}
}  // namespace

TORCH_LIBRARY(sim, m) {
  c10::SetAllocator(kSim, &device_allocator);
  at::RegisterPrivateUse1HooksInterface(&hooks);
  c10::impl::registerDeviceGuard(kSim, new Guard);
  m.def("get", &get_number).def("set", &set_number).def("generator", &generator);
  m.def("wait", [] { wait(); }).def("land", &land);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", &empty).impl("empty_strided", &empty_strided);
  m.impl("resize_", &resize).impl("_copy_from", &copy_from);
  m.impl("native_dropout", &at::native::native_dropout_cpu);
  for (auto name : {"as_strided", "view", "_reshape_alias", "unfold", "set_.source_Storage",
                    "set_.source_Storage_storage_offset", "set_.source_Tensor", "is_set_to"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_view>());
  // For these, torch's default for a new device only raises.
  for (auto name : {"convolution", "convolution_backward"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFallthrough());
}
