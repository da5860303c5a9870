// The current device, streams and events. Every kernel runs at once, whichever stream it is on.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>

#include "ordering.h"

namespace simulated {

constexpr int kMaxDevices = 16;
inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_stream_ids[kMaxDevices] = {};

// "cuda" without an index means the current device.
inline c10::Device with_index(c10::Device device) {
  TORCH_CHECK(device.index() < state.num_devices, "CUDA error: invalid device ordinal ", (int)device.index());
  return {c10::kCUDA, device.has_index() ? device.index() : current_device};
}

inline c10::Stream current_stream(c10::Device device = c10::kCUDA) {
  device = with_index(device);
  return c10::Stream(c10::Stream::UNSAFE, device, current_stream_ids[device.index()]);
}

struct Event {
  std::chrono::steady_clock::time_point time;
  Clock clock;
};

struct DeviceGuard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return state.num_devices; }
  c10::Device getDevice() const override { return {c10::kCUDA, current_device}; }
  void setDevice(c10::Device device) const override { current_device = with_index(device).index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {c10::kCUDA, std::exchange(current_device, with_index(device).index())};
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, with_index(device));
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> last_id = 0;
    return c10::Stream(c10::Stream::UNSAFE, with_index(device), ++last_id);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::Stream before = current_stream(stream.device());
    current_stream_ids[before.device_index()] = stream.id();
    return before;
  }
  bool queryStream(const c10::Stream& stream) const override {
    host_has_seen(clock_of(stream));
    return true;
  }
  void synchronizeStream(const c10::Stream& stream) const override { host_waits_for(clock_of(stream)); }
  void synchronizeDevice(c10::DeviceIndex index) const override { host_waits_for(clock_of_all_streams(index)); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override;  // in memory.h

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Event;
    *(Event*)*event = {std::chrono::steady_clock::now(), clock_of(stream)};
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete (Event*)event; }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) stream_waits_for(stream, ((Event*)event)->clock);
  }
  bool queryEvent(void* event) const override {
    if (event) host_has_seen(((Event*)event)->clock);
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (event) host_waits_for(((Event*)event)->clock);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(((Event*)end)->time - ((Event*)start)->time).count();
  }
};

}  // namespace simulated
