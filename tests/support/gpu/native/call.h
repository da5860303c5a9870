// One call of an operator on the device: what CUDA would refuse, and what it would cost.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "memory.h"

namespace simulated {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

// Visits a tensor, or each tensor of a list.
template <class Visit>
void each_tensor(const IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const IValue& item : value.toListRef()) each_tensor(item, visit);
}

// The same value, with each of its tensors replaced.
template <class Replace>
IValue map_tensors(const IValue& value, const Replace& replace) {
  if (value.isTensor() && value.toTensor().defined()) return replace(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, replace));
  return mapped;
}

struct Call {
  const c10::OperatorHandle& op;
  Stack arguments;

  const std::string& name() const { return op.schema().name(); }
  const c10::Argument& declared(size_t position) const { return op.schema().arguments()[position]; }
  bool is_copy() const { return name() == "aten::copy_" || name() == "aten::_foreach_copy_"; }
  bool holds_indices(size_t position) const {
    return position == 1 && (name() == "aten::index" || name() == "aten::_index_put_impl_");
  }

  // Visits each tensor with the position of its argument.
  template <class Visit>
  void each_argument(const Visit& visit) const {
    for (size_t position = 0; position < arguments.size(); position++)
      each_tensor(arguments[position], [&](const Tensor& tensor) { visit(tensor, position); });
  }

  // The one device that the call runs on. Only copies, indices and single numbers may come from elsewhere.
  c10::Device checked_device() const {
    std::optional<c10::Device> device;
    for (const IValue& argument : arguments) {
      if (argument.isDevice()) device = with_index(argument.toDevice());
      TORCH_CHECK(!argument.isGenerator() || argument.toGenerator().device().is_cuda(),
                  "Expected a 'cuda' device type for generator but found 'cpu'");
    }
    each_argument([&](const Tensor& tensor, size_t) {
      if (!device && tensor.is_cuda()) device = tensor.device();
    });
    device = device.value_or(with_index(c10::kCUDA));
    each_argument([&](const Tensor& tensor, size_t position) {
      bool may_differ = is_copy() || (tensor.is_cpu() && (tensor.dim() == 0 || holds_indices(position)));
      TORCH_CHECK(may_differ || tensor.device() == *device, "Expected all tensors to be on the same device, but ",
                  name(), " runs on ", *device, " and its ", declared(position).name(), " is on ", tensor.device());
    });
    return *device;
  }

  // The host needs these operators' values, to return them or to know the size of the result.
  bool reads_values() const {
    static const std::set<std::string> names = {
        "aten::_local_scalar_dense", "aten::equal",    "aten::nonzero",    "aten::masked_select",     "aten::bincount",
        "aten::_unique",             "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive"};
    return names.contains(name()) || (name() == "aten::repeat_interleave" && arguments[1].isNone());
  }

  bool makes_host_wait() const {
    bool waits = reads_values();
    bool is_blocking_copy = is_copy() && !arguments[2].toBool();
    each_argument([&](const Tensor& tensor, size_t position) {
      waits |= is_blocking_copy && tensor.is_cpu() && tensor.numel();
      // Indices on the host are first copied, and a mask is first turned into indices.
      waits |= holds_indices(position) && (tensor.is_cpu() || tensor.scalar_type() == c10::kBool);
    });
    return waits;
  }

  // Throws if the use races with one on another stream.
  void note_use(const Tensor& tensor, bool is_write) const {
    Block* block = Block::of(tensor.storage().data_ptr());
    if (!block || !tensor.numel()) return;
    size_t begin_byte = tensor.storage_offset() * tensor.itemsize();
    size_t span_bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
    block->history.add(current_stream(tensor.device()), name().c_str(), is_write, begin_byte, begin_byte + span_bytes);
  }

  void note_arguments() const {
    each_argument([&](const Tensor& tensor, size_t position) {
      const c10::AliasInfo* alias = declared(position).alias_info();
      note_use(tensor, alias && alias->isWrite());
    });
  }

  // Every argument is taken to be read or written once, and every new result to be written once.
  void count_bytes(int64_t result_bytes) const {
    if (uncounted_depth) return;
    Locked locked;
    state.moved_bytes += result_bytes;
    each_argument([&](const Tensor& tensor, size_t position) {
      state.moved_bytes += std::min<int64_t>(tensor.numel() * tensor.itemsize(), tensor.storage().nbytes());
      if (is_copy() && position == 1 && tensor.is_cpu()) state.uploaded_bytes += tensor.nbytes();
    });
  }
};

}  // namespace simulated
