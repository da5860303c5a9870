// The allocators of device memory and of pinned host memory. Both hand out ordinary memory, and count it.
#pragma once
#include <c10/core/Allocator.h>
#include <c10/core/StorageImpl.h>
#include <sys/mman.h>

#include <bit>
#include <cstring>
#include <map>

#include "state.h"
#include "streams.h"

namespace simulated {

constexpr size_t kAlignmentBytes = 512;  // CUDA's caching allocator rounds sizes up to this.
constexpr size_t kMappedFromBytes = 1 << 16;

// Zeroed memory. A large block is mapped, so that it costs nothing until it is written.
inline char* take_memory(size_t bytes) {
  if (bytes < kMappedFromBytes) return (char*)memset(aligned_alloc(kAlignmentBytes, bytes), 0, bytes);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK(data != MAP_FAILED, "The host cannot map ", bytes, " bytes for the simulated device.");
  return (char*)data;
}

inline void return_memory(void* data, size_t bytes) {
  if (bytes < kMappedFromBytes) free(data);
  else munmap(data, bytes);
}

// Behind the `DataPtr` of every storage on the device.
struct Block {
  char* data;
  size_t bytes;
  bool is_counted = false;
  History history{current_stream()};

  // False if the block does not fit.
  bool count() {
    Locked locked;
    if (is_counted) return true;
    if (state.allocated_bytes + (int64_t)bytes > state.limit_bytes) return false;
    is_counted = true;
    state.allocated_bytes += bytes;
    state.peak_bytes = std::max(state.peak_bytes, state.allocated_bytes);
    return true;
  }

  static void release(void* context) {
    Block* block = (Block*)context;
    Locked locked;
    if (block->is_counted) state.allocated_bytes -= block->bytes;
    return_memory(block->data, block->bytes);
    delete block;
  }

  // Null for an empty storage, and for one on the host.
  static Block* of(const c10::DataPtr& data) { return data.cast_context<Block>(release); }
};

inline void DeviceGuard::recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const {
  if (Block* block = Block::of(data)) block->history.record_stream(stream);
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t wanted_bytes) override {
    c10::Device device(c10::kCUDA, current_device);
    if (!wanted_bytes) return {nullptr, device};
    size_t bytes = (wanted_bytes + kAlignmentBytes - 1) / kAlignmentBytes * kAlignmentBytes;
    Block* block = new Block{take_memory(bytes), bytes};
    c10::DataPtr pointer(block->data, block, Block::release, device);
    TORCH_CHECK_WITH(OutOfMemoryError, uncounted_depth || block->count(), "CUDA out of memory. Tried to allocate ",
                     bytes >> 20, " MiB, with ", state.allocated_bytes >> 20, " of ", state.limit_bytes >> 20,
                     " MiB in use.");
    return pointer;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};

// Like torch's own, it rounds sizes up to a power of two, and keeps freed blocks until its cache is emptied.
struct PinnedAllocator : c10::Allocator {
  std::map<char*, size_t> bytes_at;
  std::multimap<size_t, char*> cached;

  c10::DataPtr allocate(size_t wanted_bytes) override {
    if (!wanted_bytes) return {nullptr, c10::Device(c10::kCPU)};
    size_t bytes = std::bit_ceil(std::max(wanted_bytes, kAlignmentBytes));
    Locked locked;
    auto reused = cached.extract(bytes);
    char* data = reused ? reused.mapped() : take_memory(bytes);
    if (!reused) pin(data, bytes);
    return {data, data, release, c10::Device(c10::kCPU)};
  }

  static void release(void* data) {
    Locked locked;
    auto& self = forever<PinnedAllocator>();
    self.cached.emplace(self.bytes_at.at((char*)data), (char*)data);
  }

  void pin(char* data, size_t bytes) {
    bytes_at[data] = bytes;
    state.pinned_bytes += bytes;
    state.peak_pinned_bytes = std::max(state.peak_pinned_bytes, state.pinned_bytes);
  }

  void unpin(char* data) {
    if (auto pinned = bytes_at.extract(data)) state.pinned_bytes -= pinned.mapped();
  }

  bool holds(const void* data) const {
    Locked locked;
    auto after = bytes_at.upper_bound((char*)data);
    return after != bytes_at.begin() && data < std::prev(after)->first + std::prev(after)->second;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};

EXPORT void empty_host_cache() {
  Locked locked;
  auto& allocator = forever<PinnedAllocator>();
  for (auto [bytes, data] : std::exchange(allocator.cached, {})) {
    allocator.unpin(data);
    return_memory(data, bytes);
  }
}

EXPORT void register_host_memory(char* data, size_t bytes) {
  Locked locked;
  forever<PinnedAllocator>().pin(data, bytes);
}

EXPORT void unregister_host_memory(char* data) {
  Locked locked;
  forever<PinnedAllocator>().unpin(data);
}

// Counts a storage that was allocated while nothing was counted. False if it does not fit.
EXPORT bool count_storage(c10::StorageImpl* storage) {
  Block* block = Block::of(storage->data_ptr());
  return !block || block->count();
}

}  // namespace simulated
