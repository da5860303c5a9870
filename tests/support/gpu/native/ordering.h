// Finds races between streams. Kernels here run at once, so a race never spoils a result: it is an error instead.
//
// Each stream numbers its kernels, and has a clock that says up to which number it has waited for each other
// stream. Each block of memory remembers which kernels used it. Two uses of the same bytes, of which one is a
// write, race unless the clock of the later one covers the earlier one.
#pragma once
#include <c10/core/Stream.h>

#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "state.h"

namespace simulated {

using Clock = std::unordered_map<c10::Stream, int64_t>;

inline void advance(Clock& clock, const Clock& other) {
  for (auto [stream, number] : other) clock[stream] = std::max(clock[stream], number);
}

struct Use {
  c10::Stream stream;
  int64_t number;
  const char* kernel;
  bool is_write;
  size_t begin_byte, end_byte;
  bool is_of_freed_tensor = false;

  bool is_covered_by(const Clock& clock) const {
    auto waited = clock.find(stream);
    return waited != clock.end() && waited->second >= number;
  }
};

struct Timeline {
  std::unordered_map<c10::Stream, Clock> clocks;
  // What the host has waited for, which is therefore over before anything that it launches next.
  Clock finished;
  // CUDA's allocator gives freed memory to the next tensor made on the stream that allocated it, without waiting.
  // So for each such stream, these are the last uses of that memory by each stream.
  std::unordered_map<c10::Stream, std::unordered_map<c10::Stream, Use>> freed;
};

inline Timeline& timeline() { return forever<Timeline>(); }

inline Clock clock_of(c10::Stream stream) {
  Locked locked;
  return timeline().clocks[stream];
}

inline void stream_waits_for(c10::Stream stream, const Clock& clock) {
  Locked locked;
  advance(timeline().clocks[stream], clock);
}

inline void host_has_seen(const Clock& clock) {
  Locked locked;
  advance(timeline().finished, clock);
}

inline void host_waits_for(const Clock& clock) {
  if (uncounted_depth) return;
  host_has_seen(clock);
  if (state.on_sync) state.on_sync();
}

inline Clock clock_of_all_streams(c10::DeviceIndex device) {
  Locked locked;
  Clock all;
  for (auto& [stream, clock] : timeline().clocks)
    if (stream.device_index() == device) all[stream] = clock[stream];
  return all;
}

// The uses of one block of memory that may still be running.
class History {
 public:
  explicit History(c10::Stream owner) : owner_(owner) {
    Locked locked;
    auto& freed = timeline().freed[owner];
    std::erase_if(freed, [](const auto& entry) { return entry.second.is_covered_by(timeline().finished); });
    for (auto& [stream, use] : freed) uses_.push_back(use);
  }

  ~History() {
    Locked locked;
    for (const Use& use : uses_) {
      if (use.is_of_freed_tensor || recorded_.contains(use.stream)) continue;
      Use whole{use.stream, use.number, use.kernel, use.is_write, 0, SIZE_MAX, true};
      Use& last = timeline().freed[owner_].try_emplace(use.stream, whole).first->second;
      if (last.number < use.number) last = whole;
    }
  }

  // After `record_stream`, the allocator waits for that stream before it hands the memory out again.
  void record_stream(c10::Stream stream) {
    Locked locked;
    if (stream != owner_) recorded_.insert(stream);
  }

  void add(c10::Stream stream, const char* kernel, bool is_write, size_t begin_byte, size_t end_byte) {
    Locked locked;
    Clock& clock = timeline().clocks[stream];
    Use use{stream, ++clock[stream], kernel, is_write, begin_byte, end_byte};
    std::erase_if(uses_, [](const Use& earlier) { return earlier.is_covered_by(timeline().finished); });
    for (const Use& earlier : uses_) {
      bool overlaps = begin_byte < earlier.end_byte && earlier.begin_byte < end_byte;
      if (overlaps && (is_write || earlier.is_write) && !earlier.is_covered_by(clock)) refuse(earlier, use);
    }
    // Whatever would race with these would also race with the new use.
    std::erase_if(uses_, [&](const Use& earlier) {
      bool is_inside = begin_byte <= earlier.begin_byte && earlier.end_byte <= end_byte;
      return is_inside && (is_write || !earlier.is_write) && earlier.is_covered_by(clock);
    });
    uses_.push_back(use);
  }

 private:
  static void refuse(const Use& earlier, const Use& use) {
    TORCH_CHECK(false, "Race between streams: ", use.kernel, " on stream ", use.stream.id(),
                use.is_write ? " writes" : " reads", " memory that ", earlier.kernel, " on stream ",
                earlier.stream.id(), " may still be ", earlier.is_write ? "writing" : "reading",
                earlier.is_of_freed_tensor ? ", as a tensor that has been freed. Call record_stream on that, or make"
                                           : ". Make",
                " stream ", use.stream.id(), " wait for stream ", earlier.stream.id(), ".");
  }

  c10::Stream owner_;
  std::vector<Use> uses_;
  std::unordered_set<c10::Stream> recorded_;
};

}  // namespace simulated
