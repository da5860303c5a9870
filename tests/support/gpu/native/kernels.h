// The device's kernels: the CPU's, run on the same memory.
#pragma once
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "generator.h"
#include "shapes_only.h"

namespace simulated {

using c10::DispatchKey;
using c10::DispatchKeySet;

inline c10::Storage new_storage(size_t bytes, c10::Allocator* allocator, c10::DataPtr data = {}) {
  if (!data) data = allocator->allocate(bytes);
  return {c10::Storage::use_byte_size_t(), bytes, std::move(data), allocator, /*resizable=*/true};
}

inline Tensor laid_out_like(const Tensor& like, c10::Storage storage, DispatchKey backend) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), DispatchKeySet(backend), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  // A conjugate or negative view is only a flag, until a copy applies it.
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// A CPU tensor over the memory of a tensor on the device, which must outlive it.
inline Tensor host_twin(const Tensor& tensor) {
  c10::DataPtr borrowed(tensor.storage().mutable_data(), c10::Device(c10::kCPU));
  auto storage = new_storage(tensor.storage().nbytes(), c10::GetCPUAllocator(), std::move(borrowed));
  return laid_out_like(tensor, storage, DispatchKey::CPU);
}

inline Tensor meta_twin(const Tensor& tensor) {
  auto storage = new_storage(tensor.storage().nbytes(), c10::GetAllocator(c10::kMeta));
  return laid_out_like(tensor, storage, DispatchKey::Meta);
}

// Runs a call on twins of its tensors: on the CPU for values, or on the meta device for shapes alone.
class TwinCall {
 public:
  explicit TwinCall(const Call& call) : call_(call), is_skipped_(is_skipped(call)) {}

  Stack run() {
    Stack stack;
    for (size_t position = 0; position < call_.arguments.size(); position++) stack.push_back(twin_of(position));
    call_.op.callBoxed(&stack);
    for (auto& [twin, original] : twins_) follow_resize(twin, original);
    for (IValue& result : stack) result = map_tensors(result, [&](const Tensor& twin) { return on_device(twin); });
    call_.count_bytes(result_bytes_);
    return stack;
  }

 private:
  IValue twin_of(size_t position) {
    const IValue& argument = call_.arguments[position];
    if (argument.isDevice()) return c10::Device(is_skipped_ ? c10::kMeta : c10::kCPU);
    if (call_.declared(position).name() == "generator") {
      at::Generator given = argument.isNone() ? default_generator() : argument.toGenerator();
      return is_skipped_ ? IValue() : IValue(given.get<Generator>()->on_host);
    }
    return map_tensors(argument, [&](const Tensor& tensor) {
      bool is_kept = !tensor.is_cuda() && (!is_skipped_ || tensor.dim() == 0);
      Tensor twin = is_kept ? tensor : is_skipped_ ? meta_twin(tensor) : host_twin(tensor);
      twins_.emplace_back(twin, tensor);
      return twin;
    });
  }

  // A kernel may resize its `out` argument.
  void follow_resize(const Tensor& twin, const Tensor& original) {
    if (twin.sizes() == original.sizes() && twin.strides() == original.strides()) return;
    c10::TensorImpl* resized = original.unsafeGetTensorImpl();
    if (twin.storage().nbytes() > original.storage().nbytes()) resized->set_storage_keep_dtype(uploaded(twin));
    resized->set_sizes_and_strides(twin.sizes(), twin.strides(), twin.storage_offset());
    call_.note_use(original, /*is_write=*/true);
  }

  Tensor on_device(const Tensor& result) {
    for (auto& [twin, original] : twins_)
      if (twin.is_same(result)) return original;
    Tensor tensor = laid_out_like(result, uploaded(result), DispatchKey::CUDA);
    if (is_skipped_ && is_filled_with_ones(call_, tensor)) host_twin(tensor).fill_(1);
    call_.note_use(tensor, /*is_write=*/true);
    return tensor;
  }

  c10::Storage uploaded(const Tensor& twin) {
    size_t bytes = twin.storage().nbytes();
    c10::Storage storage = new_storage(bytes, &forever<DeviceAllocator>());
    if (bytes && !is_skipped_) memcpy(storage.mutable_data(), twin.storage().data(), bytes);
    result_bytes_ += bytes;
    return storage;
  }

  const Call& call_;
  bool is_skipped_;
  std::vector<std::pair<Tensor, Tensor>> twins_;  // each with its original
  int64_t result_bytes_ = 0;
};

inline void compute(const c10::OperatorHandle& op, Stack* stack) {
  Call call{op, torch::jit::pop(*stack, op.schema().arguments().size())};
  c10::DeviceGuard on_its_device(call.checked_device());
  call.note_arguments();
  if (call.makes_host_wait()) host_waits_for(clock_of(current_stream()));

  // Autograd, autocast and Python's dispatch modes have seen this call, and must not see its twin.
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::impl::ExcludeDispatchKeyGuard unobserved(c10::autocast_dispatch_keyset | c10::python_ks);
  for (IValue& result : TwinCall(call).run()) stack->push_back(std::move(result));
}

// The CPU's kernels for views and resizing never ask where the memory is.
inline void rearrange(const c10::OperatorHandle& op, Stack* stack) {
  c10::DeviceGuard on_its_device(torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor().device());
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

inline Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                    std::optional<c10::Device> device, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  c10::DeviceGuard on_its_device(with_index(*device));
  return at::detail::empty_generic(sizes, &forever<DeviceAllocator>(), DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> dtype,
                            std::optional<c10::Layout>, std::optional<c10::Device> device, std::optional<bool>) {
  c10::DeviceGuard on_its_device(with_index(*device));
  return at::detail::empty_strided_generic(sizes, strides, &forever<DeviceAllocator>(),
                                           DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype));
}

inline void record_stream(Tensor& tensor, c10::Stream stream) {
  DeviceGuard().recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

// False if the new size does not fit.
EXPORT bool resize_storage(c10::StorageImpl* storage, size_t bytes) try {
  c10::DeviceGuard on_its_device(storage->device());
  c10::DataPtr data = forever<DeviceAllocator>().allocate(bytes);
  size_t kept_bytes = std::min(bytes, storage->nbytes());
  if (kept_bytes) memcpy(data.get(), storage->data(), kept_bytes);
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(bytes);
  return true;
} catch (const c10::OutOfMemoryError&) {
  return false;
}

}  // namespace simulated
