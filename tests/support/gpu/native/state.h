// What Python and the device share. library.py mirrors `State` field by field.
#pragma once
#include <cstdint>
#include <mutex>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace simulated {

struct State {
  // Set by Python.
  int64_t num_devices;
  int64_t limit_bytes;
  int64_t is_shapes_only;
  void (*on_sync)();
  // Counted here, over all devices of the process.
  int64_t allocated_bytes;
  int64_t peak_bytes;
  int64_t pinned_bytes;
  int64_t peak_pinned_bytes;
  int64_t moved_bytes;
  int64_t uploaded_bytes;
};

inline State state{};

// Tensors are still freed while the process exits, so whatever they need is never destroyed.
template <class T>
T& forever() {
  static T* value = new T;
  return *value;
}

// One lock guards all bookkeeping. It is never held while Python or a kernel runs.
struct Locked : std::lock_guard<std::recursive_mutex> {
  Locked() : lock_guard(forever<std::recursive_mutex>()) {}
};

// Above zero while Python imitates one kernel with many operators, which a GPU would not run.
inline thread_local int uncounted_depth = 0;

EXPORT State* shared_state() { return &state; }
EXPORT void change_uncounted_depth(int change) { uncounted_depth += change; }

}  // namespace simulated
