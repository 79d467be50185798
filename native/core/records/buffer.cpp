#include "core/records/buffer.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <new>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace paceline {
namespace {

constexpr size_t kAlignment = 64;  // What Arrow recommends.

// Sizes come in four steps per doubling, so that a freed block is likely to fit the next request.
size_t round_up(size_t size) {
  const size_t step = std::max(std::bit_floor(size) / 4, kAlignment);
  return (size + step - 1) / step * step;
}

// Not aligned_alloc: glibc's leaves slivers around each block, which keep freed blocks from merging
// and make the heap grow. The byte before the data says how far back the allocation starts.
char* allocate(size_t size) {
  char* start = static_cast<char*>(std::malloc(size + kAlignment));
  if (start == nullptr) throw std::bad_alloc();
  const size_t gap = kAlignment - reinterpret_cast<uintptr_t>(start) % kAlignment;
  start[gap - 1] = static_cast<char>(gap);
  return start + gap;
}

void release(char* data) { std::free(data - data[-1]); }

// Recently freed blocks. Nobody waits for its lock, so a child forked while it was held goes on
// without the pool instead of hanging.
class Pool {
 public:
  struct Block {
    char* data;
    size_t size;
  };

  // The block may be up to half as large again as `size`.
  Block take(size_t size) {
    if (std::unique_lock lock(mutex_, std::defer_lock); size >= kMinSize && lock.try_lock()) {
      const auto found = std::ranges::find_if(blocks_, [size](const Block& block) {
        return block.size >= size && block.size <= size + size / 2;
      });
      if (found != blocks_.end()) {
        const Block block = *found;
        blocks_.erase(found);
        bytes_ -= block.size;
        return block;
      }
    }
    return {allocate(size), size};
  }

  void give(char* data, size_t size) {
    std::unique_lock lock(mutex_, std::defer_lock);
    if (size < kMinSize || size > kMaxBytes || !lock.try_lock()) return release(data);
    blocks_.push_front({data, size});
    for (bytes_ += size; bytes_ > kMaxBytes || blocks_.size() > kMaxBlocks; blocks_.pop_back()) {
      bytes_ -= blocks_.back().size;
      release(blocks_.back().data);
    }
  }

 private:
#ifdef PACELINE_SANITIZED
  static constexpr size_t kMinSize = SIZE_MAX;  // A sanitizer must see every block come and go.
#else
  static constexpr size_t kMinSize = 4096;
#endif
  static constexpr size_t kMaxBytes = 48 << 20;
  static constexpr size_t kMaxBlocks = 512;

  std::mutex mutex_;
  std::deque<Block> blocks_;  // The newest first: it is likeliest to be in the CPU's cache.
  size_t bytes_ = 0;
};

Pool& pool() {
  static Pool* const instance = new Pool;  // Never destroyed: buffers may outlive statics.
  return *instance;
}

}  // namespace

Buffer::Buffer(size_t capacity) {
  const auto [data, size] = pool().take(round_up(capacity + kPadding));
  data_ = end_ = data;
  limit_ = data_ + size - kPadding;
}

Buffer::~Buffer() {
  if (data_ != nullptr) pool().give(data_, limit_ - data_ + kPadding);
}

void Buffer::append_uncached(std::string_view bytes) {
#if defined(__SSE2__)
  const size_t head = std::min(-reinterpret_cast<uintptr_t>(end_) % kAlignment, bytes.size());
  append(bytes.substr(0, head));
  bytes.remove_prefix(head);
  const auto* from = reinterpret_cast<const __m128i*>(bytes.data());
  auto* to = reinterpret_cast<__m128i*>(end_);
  const size_t vectors = bytes.size() / sizeof(__m128i);
#pragma GCC unroll 4
  for (size_t i = 0; i < vectors; ++i) _mm_stream_si128(to + i, _mm_loadu_si128(from + i));
  _mm_sfence();
  advance(vectors * sizeof(__m128i));
  bytes.remove_prefix(vectors * sizeof(__m128i));
#endif
  append(bytes);
}

void Buffer::reserve(size_t capacity) {
  if (capacity <= size() + room()) return;
  Buffer larger(capacity);
  larger.append(view());
  swap(larger);
}

}  // namespace paceline
