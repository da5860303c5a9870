// A random generator that says it is on the device, and draws with one of the CPU's.
#pragma once
#include <ATen/CPUGeneratorImpl.h>

#include "state.h"

namespace simulated {

struct Generator : c10::GeneratorImpl {
  at::Generator on_host = at::detail::createCPUGenerator();

  explicit Generator(c10::DeviceIndex index)
      : GeneratorImpl({c10::kCUDA, index}, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  uint64_t seed() override { return on_host.seed(); }
  uint64_t current_seed() const override { return on_host.current_seed(); }
  void set_current_seed(uint64_t seed) override { on_host.set_current_seed(seed); }
  uint64_t get_offset() const override { return on_host.get_offset(); }
  void set_offset(uint64_t offset) override { on_host.set_offset(offset); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return on_host.getIntrusivePtr()->get_state(); }
  void set_state(const c10::TensorImpl& saved) override { on_host.getIntrusivePtr()->set_state(saved); }

  // Compiled code swaps states like this around an attention that it will recompute.
  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    on_host = static_cast<Generator&>(*other).on_host;
  }
  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    auto sharing = c10::make_intrusive<Generator>(device().index());
    sharing->on_host = on_host;
    return sharing;
  }

  GeneratorImpl* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->on_host = on_host.clone();
    return copy;
  }
};

// Python makes the default generator, which all devices share, so that `torch.manual_seed` reaches it.
inline at::Generator& default_generator() { return forever<at::Generator>(); }

EXPORT void set_default_generator(c10::GeneratorImpl* generator) {
  default_generator() = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

}  // namespace simulated
