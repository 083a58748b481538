// A device whose memory is the host's. `stand_in.py` builds this, and says what it is for.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>
#include <set>

using at::Tensor;

extern "C" {
void (*on_wait)(const char* reason) = nullptr;
bool is_mps = false;
int failed_assertions = 0;
}

namespace {

constexpr auto TYPE = c10::DeviceType::PrivateUse1;
const c10::Device DEVICE(TYPE, 0);

// The copies that a kernel makes to run on the CPU are not the caller's.
thread_local int kernels_running = 0;
struct InKernel {
  InKernel() { ++kernels_running; }
  ~InKernel() { --kernels_running; }
};

void wait_for(const std::string& reason) {
  if (on_wait && !kernels_running) on_wait(reason.c_str());
}

// Memory

struct HostMemory : at::Allocator {
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
};

struct DeviceAllocator : HostMemory {
  at::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    if (data) std::memset(data, 0xFF, bytes);  // NaN in every float format
    return {data, data, c10::free_cpu, DEVICE};
  }
} device_allocator;

std::mutex pinned_lock;
std::set<const void*>& pinned = *new std::set<const void*>;

struct PinnedAllocator : HostMemory {
  static void release(void* data) {
    std::lock_guard<std::mutex> guard(pinned_lock);
    pinned.erase(data);
    c10::free_cpu(data);
  }
  at::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes + 1);
    std::lock_guard<std::mutex> guard(pinned_lock);
    pinned.insert(data);
    return {data, data, release, at::Device(at::kCPU)};
  }
} pinned_allocator;

// What torch asks of any accelerator

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard<std::mutex> guard(pinned_lock);
    return pinned.count(data);
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
} hooks;

struct OneStream : c10::impl::NoOpDeviceGuardImpl<TYPE> {
  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, DEVICE); }
  c10::Device getDevice() const override { return DEVICE; }
  c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream(); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(c10::DeviceIndex) const override { wait_for("synchronize"); }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, OneStream);
REGISTER_ALLOCATOR(TYPE, &device_allocator)
const bool is_registered = (at::RegisterPrivateUse1HooksInterface(&hooks), true);

// Kernels

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                     std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                     std::optional<c10::Device>, std::optional<bool>) {
  const auto type = c10::dtype_or_default(dtype);
  TORCH_CHECK_TYPE(!is_mps || kernels_running || type != at::kDouble, "MPS has no float64");
  const c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, keys, type);
}

Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
             std::optional<c10::Layout>, std::optional<c10::Device>, std::optional<bool>,
             std::optional<c10::MemoryFormat> format) {
  const Tensor like = at::detail::empty_meta(sizes, dtype, {}, at::kMeta, {}, format);
  return empty_strided(sizes, like.strides(), dtype, {}, {}, {});
}

// The same memory, as a CPU tensor.
Tensor on_host(const Tensor& x) {
  if (x.is_cpu()) return x;
  Tensor alias = at::from_blob(x.data_ptr(), x.sizes(), x.strides(), x.options().device(at::kCPU));
  alias._set_conj(x.is_conj());
  alias._set_neg(x.is_neg());
  return alias;
}

Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  const bool is_upload = from.is_cpu() && !to.is_cpu();
  const bool is_pageable = is_upload && !hooks.isPinnedPtr(from.storage().data());
  if (to.is_cpu()) wait_for("copy to the host");
  if (is_upload && (!non_blocking || is_pageable)) wait_for("copy from the host");
  // MPS reads pageable memory later, when its owner may have freed it.
  if (is_mps && is_pageable && non_blocking && !kernels_running) return to;
  on_host(to).copy_(on_host(from));
  return to;
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) {
  return copy(from, to.sizes() == from.sizes() ? to : to.resize_(from.sizes()), false);
}

c10::Scalar item(const Tensor& x) {
  wait_for("item");
  return on_host(x).item();
}

bool has(const std::string& text, const char* part) { return text.find(part) != text.npos; }

void check_argument(const std::string& op, const std::string& name, const c10::IValue& value) {
  TORCH_CHECK(!value.isGenerator(), op, " needs a generator of its own device");
  if (value.isList()) {
    for (const auto& entry : value.toListRef()) check_argument(op, name, entry);
  }
  if (!value.isTensor() || !value.toTensor().defined()) return;
  const Tensor& x = value.toTensor();
  const bool is_subscript = name == "indices" && (op == "aten::index" || has(op, "index_put"));
  if (is_subscript && x.is_cpu()) return wait_for("index from the host");
  if (is_subscript && x.scalar_type() == at::kBool) return wait_for("bool index");
  TORCH_CHECK(!x.is_cpu() || !x.dim() || name == "batch_sizes" || has(name, "lengths"),
              "Expected all tensors to be on the same device, but ", op, " has ", name, " on cpu");
}

// Any operator, by torch's CPU kernel.
void run_on_host(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const std::string& op = handle.schema().name();
  const auto& parameters = handle.schema().arguments();
  for (size_t i = 0; i < parameters.size() && !kernels_running; ++i) {
    check_argument(op, parameters[i].name(), torch::jit::peek(*stack, i, parameters.size()));
  }
  const bool asserts = has(op, "_assert_async");
  TORCH_CHECK_NOT_IMPLEMENTED(!(is_mps && asserts), op, " is not implemented for MPS");
  for (const char* reader : {"nonzero", "unique", "masked_select", "equal", "repeat_interleave"}) {
    if (has(op, reader)) wait_for(op);
  }
  const c10::IValue& first = torch::jit::peek(*stack, 0, parameters.size());
  const bool starts_with_number = first.isTensor() && first.toTensor().is_cpu();
  const InKernel running;
  try {
    at::native::cpu_fallback(handle, stack);
    // It puts the result on the device of the first argument, which in `7 // x` is the CPU.
    if (starts_with_number && stack->back().isTensor()) {
      stack->back() = stack->back().toTensor().to(DEVICE);
    }
  } catch (const std::exception& error) {
    const bool is_outside = has(error.what(), "out of bounds") || has(error.what(), "index out of");
    failed_assertions += asserts || is_outside;
    throw;
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  using Sizes = c10::IntArrayRef;
  namespace native = at::native;
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy);
  m.impl("_copy_from_and_resize", resize_and_copy);
  m.impl("_local_scalar_dense", item);

  // These change only a tensor's sizes and strides, or its storage.
  m.impl("view", native::view);
  m.impl("unfold", native::unfold);
  m.impl("_reshape_alias", native::_reshape_alias);
  m.impl("view_as_real", native::view_as_real);
  m.impl("view_as_complex", native::view_as_complex);
  m.impl("as_strided", native::as_strided_tensorimpl);
  m.impl("set_.source_Tensor", native::set_tensor_);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, c10::Storage)>(native::set_));
  m.impl("set_.source_Storage_storage_offset", native::set_storage_cpu_);
  using Resize = const Tensor& (*)(const Tensor&, Sizes, std::optional<c10::MemoryFormat>);
  m.impl("resize_", static_cast<Resize>(native::resize_));

  // Without a kernel of the device's own, torch would compose these from other operators.
  for (const char* op : {"native_layer_norm", "native_group_norm", "remainder.Scalar_Tensor"}) {
    m.impl(op, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

}  // namespace

extern "C" void count_kernel(int change) { kernels_running += change; }
