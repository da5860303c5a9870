// Registers the simulated device with torch, in the places that a build without CUDA leaves empty.
// The headers beside this file are compiled with it as one unit, because parsing torch's takes most of the time.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include "kernels.h"

namespace at {

// How torch's core asks about CUDA. It looks for this class by name, once, while `torch` is imported.
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return simulated::state.num_devices; }
  DeviceIndex getCurrentDevice() const override { return simulated::current_device; }
  Allocator* getCUDADeviceAllocator() const override { return &simulated::forever<simulated::DeviceAllocator>(); }
  Allocator* getPinnedMemoryAllocator() const override { return &simulated::forever<simulated::PinnedAllocator>(); }
  bool isPinnedPtr(const void* data) const override {
    return simulated::forever<simulated::PinnedAllocator>().holds(data);
  }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return simulated::default_generator(); }
  Generator getNewGenerator(DeviceIndex index) const override { return make_generator<simulated::Generator>(index); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

namespace simulated {

C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard);

// Kernels stay registered as long as their library lives.
template <DispatchKey key>
torch::Library& aten_kernels() {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  return *library;
}

// `scaled_dot_product_attention` asks through a function pointer. This passes the question on to attention.py.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const std::optional<Tensor>& mask, double dropout, bool is_causal,
                         std::optional<double> scale, bool enable_gqa) {
  static auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::_fused_sdp_choice", "");
  Stack stack{query, key, value, mask, dropout, is_causal, scale, enable_gqa};
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CUDA), &stack);
  return stack.back().toInt();
}

EXPORT void register_basics() {
  c10::SetAllocator(c10::kCUDA, &forever<DeviceAllocator>());
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  aten_kernels<DispatchKey::CUDA>()
      .impl("empty.memory_format", empty)
      .impl("empty_strided", empty_strided)
      .impl("record_stream", record_stream);
}

EXPORT void register_computing(const char* name) {
  aten_kernels<DispatchKey::CUDA>().impl(name, torch::CppFunction::makeFromBoxedFunction<compute>());
}

EXPORT void register_rearranging(const char* name) {
  aten_kernels<DispatchKey::CUDA>().impl(name, torch::CppFunction::makeFromBoxedFunction<rearrange>());
}

// Every call passes the key `BackendSelect` on its way to the CPU's kernel.
EXPORT void register_host_write(const char* name) {
  auto kernel = torch::CppFunction::makeFromBoxedFunction<skip_large_host_write>();
  aten_kernels<DispatchKey::BackendSelect>().impl(name, std::move(kernel));
}

}  // namespace simulated
