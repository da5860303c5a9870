// Skipping the arithmetic of large tensors, so that a model of real size runs without memory or time.
#pragma once
#include <ATen/ExpandUtils.h>

#include "call.h"

namespace simulated {

constexpr int64_t kLargeFloats = 1 << 12;
// Masks and indices decide the shapes of later tensors, so they are computed up to a far greater size.
constexpr int64_t kLargeIntegers = 1 << 22;
// The host also makes the data, so only what is the size of a weight matrix is skipped there.
constexpr int64_t kLargeOnHost = 1 << 20;

inline bool is_large(const Tensor& tensor) {
  return tensor.numel() > (c10::isIntegralType(tensor.scalar_type(), true) ? kLargeIntegers : kLargeFloats);
}

// Small arguments may give a large result, as when an index chooses between two rows for each token.
inline bool broadcasts_to_large(const Call& call) {
  if (!call.op.hasTag(at::Tag::pointwise)) return false;
  at::DimVector sizes;
  bool has_floats = false;
  call.each_argument([&](const Tensor& tensor, size_t position) {
    if (call.declared(position).is_out()) return;
    sizes = at::infer_size_dimvector(sizes, tensor.sizes());
    has_floats |= tensor.is_floating_point();
  });
  return has_floats && c10::multiply_integers(sizes) > kLargeOnHost;
}

inline bool is_skipped(const Call& call) {
  if (!state.is_shapes_only || call.reads_values()) return false;
  bool has_large = false, has_mask = false;
  call.each_argument([&](const Tensor& tensor, size_t position) {
    has_large |= is_large(tensor);
    has_mask |= call.name() == "aten::index" && position == 1 && tensor.scalar_type() == c10::kBool;
  });
  return (has_large || broadcasts_to_large(call)) && !has_mask;
}

// A skipped result is zero, unless it is small and later code may divide by it or assert it.
inline bool is_filled_with_ones(const Call& call, const Tensor& result) {
  return !is_large(result) && (result.is_floating_point() || call.name() == "aten::all");
}

// Zeroes a tensor on the host by giving its pages back.
inline void discard(const Tensor& tensor) {
  uintptr_t page_bytes = getpagesize(), start = (uintptr_t)tensor.data_ptr(), end = start + tensor.nbytes();
  uintptr_t first_page = (start + page_bytes - 1) / page_bytes * page_bytes, last_page = end - end % page_bytes;
  memset((void*)start, 0, first_page - start);
  madvise((void*)first_page, last_page - first_page, MADV_DONTNEED);
  memset((void*)last_page, 0, end - last_page);
}

// Stands before the CPU's in-place fills and copies, through which a model's weights pass on the host.
inline void skip_large_host_write(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  size_t num_arguments = op.schema().arguments().size();
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  const Tensor& written = torch::jit::peek(*stack, 0, num_arguments).toTensor();
  if (state.is_shapes_only && keys.highestPriorityTypeId() == c10::DispatchKey::CPU &&
      written.numel() > kLargeOnHost && is_large(written) && written.is_non_overlapping_and_dense()) {
    discard(written);
    torch::jit::drop(*stack, num_arguments - 1);  // What is left is the result.
  } else {
    op.redispatchBoxed(keys, stack);
  }
}

}  // namespace simulated
