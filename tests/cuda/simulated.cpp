// "cuda" devices for a CPU-only build of torch. Their memory is the host's and their kernels are the CPU's, but their
// dispatch keys, their checks of devices and their autograd threads are real.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>
#include <utility>

using namespace c10;
using at::Tensor;
using std::optional;

// What simulated.py reads and sets. The order is that of its `Counters`.
extern "C" {
struct Counters {
  int64_t waits, waiting_is_an_error, unobserved, operators, bytes, peak_bytes, byte_limit, pinned_bytes;
} counters = {.byte_limit = INT64_MAX};
}

namespace {

const DeviceIndex DEVICES = 16;
thread_local DeviceIndex current = 0;  // as in CUDA, each thread starts on the first
thread_local int in_kernel = 0;  // a CPU kernel's own copies are no waits

void host_waits() {
  if (in_kernel || counters.unobserved) return;
  counters.waits++;
  TORCH_CHECK(!counters.waiting_is_an_error, "called a synchronizing CUDA operation");
}

// Memory

std::mutex blocks_lock;
struct Block {
  size_t size;
  DeviceIndex device;
};
std::map<const char*, Block> device_blocks, pinned_blocks;

const Block* block_at(const std::map<const char*, Block>& blocks, const void* address) {
  std::lock_guard<std::mutex> guard(blocks_lock);
  auto after = blocks.upper_bound(static_cast<const char*>(address));
  if (after == blocks.begin()) return nullptr;
  auto& [start, block] = *std::prev(after);
  return static_cast<const char*>(address) < start + block.size ? &block : nullptr;
}

template <bool pinned>
struct Memory : Allocator {
  static auto& blocks() { return pinned ? pinned_blocks : device_blocks; }
  static int64_t& held() { return pinned ? counters.pinned_bytes : counters.bytes; }

  static void release(void* block) {
    std::lock_guard<std::mutex> guard(blocks_lock);
    held() -= blocks()[static_cast<char*>(block)].size;
    blocks().erase(static_cast<char*>(block));
    free(block);
  }

  DataPtr allocate(size_t size) override {
    std::lock_guard<std::mutex> guard(blocks_lock);
    bool fits = pinned || int64_t(size) <= counters.byte_limit - counters.bytes;
    TORCH_CHECK_WITH(OutOfMemoryError, fits, "CUDA out of memory. Tried to allocate ", size, " bytes.");
    char* block = size ? static_cast<char*>(aligned_alloc(512, (size + 511) / 512 * 512)) : nullptr;
    if (block) {
      memset(block, 0xff, size);  // so that uninitialised memory reads as NaN
      blocks()[block] = {size, current};
      held() += size;
      counters.peak_bytes = std::max(counters.peak_bytes, counters.bytes);
    }
    return {block, block, &release, pinned ? Device(kCPU) : Device(kCUDA, current)};
  }

  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

Memory<false> device_memory;
Memory<true> pinned_memory;
const int registered = (SetAllocator(kCUDA, &device_memory), 0);

// Each device has one stream, which is always done

struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device device) const override { return Device(kCUDA, std::exchange(current, device.index())); }
  Device getDevice() const override { return Device(kCUDA, current); }
  void setDevice(Device device) const override { current = device.index(); }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.index(); }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Kernels

// A CPU tensor over the same memory.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  void* data = const_cast<void*>(tensor.storage().data());
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), DataPtr(data, Device(kCPU)));
  auto alias = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor empty(IntArrayRef sizes, optional<ScalarType> dtype, optional<Layout>, optional<Device> device, optional<bool>,
             optional<MemoryFormat> format) {
  OptionalDeviceGuard guard(device);
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(sizes, &device_memory, keys, dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> dtype, optional<Layout>,
                     optional<Device> device, optional<bool>) {
  OptionalDeviceGuard guard(device);
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(sizes, strides, &device_memory, keys, dtype_or_default(dtype));
}

Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_meta()) return to;
  TORCH_CHECK(!from.is_meta(), "Cannot copy out of meta tensor");
  if (to.is_cpu() != from.is_cpu() && to.numel()) {
    bool pageable = !block_at(pinned_blocks, (to.is_cpu() ? to : from).storage().data());
    if (pageable || !non_blocking) host_waits();
  }
  OptionalDeviceGuard guard(to.is_cuda() ? to.device() : from.device());
  counters.operators += !in_kernel && !counters.unobserved;
  to.storage().mutable_data();  // memory that is copied on write is copied now
  on_host(to).copy_(on_host(from));
  return to;
}

const Tensor& resize_(const Tensor& tensor, IntArrayRef sizes, optional<MemoryFormat>) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  size_t needed = (tensor.numel() + tensor.storage_offset()) * tensor.itemsize();
  if (needed > tensor.storage().nbytes()) {
    DeviceGuard guard(tensor.device());
    tensor.storage().set_data_ptr_noswap(device_memory.allocate(needed));
    tensor.storage().set_nbytes(needed);
  }
  return tensor;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  resize_(to, from.sizes(), {});
  to.storage().mutable_data();
  on_host(to).copy_(on_host(from));
  return to;
}

Scalar item(const Tensor& tensor) {
  host_waits();
  return on_host(tensor).item();
}

Tensor& set_(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  if (strides.empty()) impl->set_sizes_contiguous(sizes);
  else impl->set_sizes_and_strides(sizes, strides);
  return tensor;
}

// Any other operator checks its devices as CUDA's would, and runs on the CPU.
void fallback(const OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  const auto& arguments = op.schema().arguments();
  auto values = torch::jit::last(stack, arguments.size());
  optional<Device> device;
  for (size_t at = 0; at < arguments.size(); at++) {
    bool written = arguments[at].alias_info() && arguments[at].alias_info()->isWrite();
    auto check = [&](const Tensor& tensor) {
      if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0 && !written)) return;
      if (!device && tensor.is_cuda()) device = tensor.device();
      TORCH_CHECK(tensor.device() == device, "Expected all tensors to be on the same device, but found one on ",
                  tensor.device(), "! (", name, ", ", arguments[at].name(), ")");
    };
    if (values[at].isTensor()) check(values[at].toTensor());
    if (values[at].isTensorList())
      for (const Tensor& tensor : values[at].toTensorVector()) check(tensor);
  }
  if (name == "aten::nonzero" || name == "aten::equal" || name == "aten::masked_select") host_waits();
  OptionalDeviceGuard guard(device);
  counters.operators += !in_kernel && !counters.unobserved;
  struct Scope {
    Scope() { in_kernel++; }
    ~Scope() { in_kernel--; }
  } scope;
  at::native::cpu_fallback(op, stack);
}

}  // namespace

extern "C" {
int current_device() { return current; }
void set_device(int device) { current = device; }
int device_at(const void* address) {
  const Block* block = block_at(device_blocks, address);
  return block ? block->device : -1;
}
}

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return DEVICES; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return current; }
  long versionCuDNN() const override { return 0; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  bool isPinnedPtr(const void* data) const override { return block_at(pinned_blocks, data); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("copy_", copy_);
  m.impl("resize_", resize_);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("_local_scalar_dense", item);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("unfold", at::native::unfold);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("set_.source_Storage_storage_offset", set_);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  // These have a composite kernel, which would be chosen before the fallback and would ask for cuDNN.
  for (auto name : {"native_layer_norm", "native_group_norm", "convolution", "convolution_backward"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&fallback>());
}
