// What the PyTorch hooks and their shortcuts both keep of collectives. All is guarded by the GIL.
// spans.pyi describes what Python sees.
#pragma once

#include <algorithm>
#include <utility>

#include "bindings/spans/recording.h"

namespace paceline::spans {

struct Counter {
  std::string group;
  int64_t seq = 0;

  int64_t enter(const std::string& name) {
    ++seq;
    if (recording) recording->buffer->enter_collective(group, {name, seq});
    return seq;
  }
};

struct Tally {
  std::optional<int64_t> expected;
};

struct Issued : Span {
  nanobind::object channel;
  std::optional<int64_t> receiver{};
  bool waited = false;
  int64_t polls = 0;
};

// Lets one thread's calls of one entry point in one group be recorded without Python.
struct Route {
  struct Options {
    bool is_async = true;
    int64_t root = 0, received_bytes = 0;
    bool operator==(const Options&) const = default;
  };

  // The stats of a call, for the next with the same arguments. Building them is most of the work.
  struct Known {
    nanobind::object dtype;
    std::vector<int64_t> shape;
    Options options;
    std::shared_ptr<const Stats> stats;
  };

  int entry;
  unsigned long ident;
  int64_t thread;
  PyObject* group;         // `alive` closes all routes when it dies.
  nanobind::object alive;  // A weak reference.
  nanobind::object name;   // What the script passes in the group's place, or null.
  nanobind::object channel, counter_object, tally_object;
  Counter* counter;
  Tally* tally;
  int64_t adds;  // To the group's own count, with each call.
  bool on_cpu;   // A group may have a back end for each device, and counts for only one.
  std::shared_ptr<const Stats> identity{};
  std::vector<Known> known{};
};

struct Ledger {
  static constexpr size_t kMaxRoutes = 64, kMaxUnwaited = 4096;
  static inline thread_local bool inside = false;

  // Shared, as another thread can close them while a call is under way.
  std::vector<std::shared_ptr<Route>> routes;
  nanobind::dict by_work, by_storage;
  // A kernel holds the latest `Work` here, so that pybind11 gives the script that very object.
  // A shortcut does for a blocking call, whose wait comes next and then needs no table: its
  // operation stays in `latest` until something else needs `by_work`, and files it there.
  nanobind::object latest_work;
  std::optional<Issued> latest;

  void add_work(nanobind::handle work, nanobind::handle operations);
  void file_latest();
};

void bind_ledger(nanobind::module_& m);

}  // namespace paceline::spans
