// What a span is made of.
#pragma once

#include <time.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace paceline::spans {

// A phase is an index into `Schema::phase_totals`, or `kNoPhase` for the enclosing span's.
inline constexpr uint8_t kNoPhase = 7;

struct Bytes {
  std::string data;
};

struct OwnNumber {};  // Stands for `Span::number`, so that many spans can share their stats.

using Value = std::variant<int64_t, double, std::string, Bytes, OwnNumber>;

struct Stat {
  std::string name;
  Value value;
};

using Stats = std::vector<Stat>;

// What all spans of one name and phase share. Kinds are never freed, so their maker bounds them.
struct Kind {
  std::string name;
  uint8_t phase;
  bool grace;     // It may take long without being a hang.
  bool progress;  // It shows that the thread is moving on, as a garbage collection does not.
  Stats stats;    // Written once per chunk, on the event's metadata.
};

// A stretch of code to time. It is immutable, so it may be open many times at once.
struct Span {
  const Kind* kind;
  std::shared_ptr<const Stats> stats;  // May be null.
  int64_t number = 0;

  Stats own_stats() const {
    Stats own = stats ? *stats : Stats{};
    for (Stat& stat : own) {
      if (std::holds_alternative<OwnNumber>(stat.value)) stat.value = number;
    }
    return own;
  }
};

// A fact about the rank, on the journal's plane of notes.
struct Note {
  std::string name;
  int64_t time_ns;
  Stats stats;
};

// The clock of Python's `time.monotonic_ns`.
inline int64_t now_ns() {
#ifdef __APPLE__
  return clock_gettime_nsec_np(CLOCK_UPTIME_RAW);
#else
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
#endif
}

}  // namespace paceline::spans
