#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>
#include <sys/mman.h>

#include "bindings/spans/ledger.h"
#include "core/spans/signal_guard.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace paceline::spans;

namespace {

constexpr std::chrono::milliseconds kFlushTimeout{3000};

Value to_value(nb::handle value) {
  if (nb::isinstance<nb::str>(value)) return nb::cast<std::string>(value);
  if (nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  if (nb::bytes data; nb::try_cast(value, data)) return Bytes{{data.c_str(), data.size()}};
  return nb::cast<int64_t>(value);
}

nb::tuple describe(const Span& span) {
  nb::dict stats;
  const auto to_python = [&]<typename Held>(const Held& value) -> nb::object {
    if constexpr (std::is_same_v<Held, Bytes>) {
      return nb::bytes(value.data.data(), value.data.size());
    } else if constexpr (std::is_same_v<Held, OwnNumber>) {
      return nb::cast(span.number);
    } else {
      return nb::cast(value);
    }
  };
  for (const auto& [name, value] : span.stats ? *span.stats : Stats{}) {
    stats[nb::cast(name)] = std::visit(to_python, value);
  }
  const uint8_t phase = span.kind->phase;
  return nb::make_tuple(span.kind->name, phase == kNoPhase ? nb::none() : nb::cast(phase), stats);
}

using SpanHandle = nb::pointer_and_handle<Span>;

void observe(nb::handle span, bool opened) {
  if (!span.is_valid() || !recording->observer.is_valid()) return;
  const nb::object observer = recording->observer;  // It may replace itself.
  observer(span, opened);
}

void make_kind(Span* self, std::string name, std::optional<uint8_t> phase, const nb::dict& stats,
               bool grace, bool progress) {
  if (phase >= kNoPhase) throw nb::value_error("no such phase");
  // Never destroyed, as the journal's thread may still be writing when the process exits.
  static auto& kinds = *new std::vector<const Kind*>;
  kinds.push_back(
      new Kind{std::move(name), phase.value_or(kNoPhase), grace, progress, to_stats(stats)});
  new (self) Span{kinds.back(), nullptr};
}

void bind_span(nb::module_& m) {
  nb::class_<Span>(m, "Span")
      .def(
          "__init__",
          [](Span* self, const Span& like, const nb::dict& stats) {
            new (self) Span{like.kind, std::make_shared<const Stats>(to_stats(stats))};
          },
          "like"_a, "stats"_a)
      .def("__init__", &make_kind, "name"_a, "phase"_a.none(), "stats"_a, "grace"_a = false,
           "progress"_a = true)
      .def("__enter__", [](SpanHandle self) { open_span(*self.p, self.h, 0); })
      .def(
          "__exit__",
          [](SpanHandle self, nb::handle, nb::handle, nb::handle) { close_span(*self.p, self.h); },
          nb::arg().none(), nb::arg().none(), nb::arg().none())
      .def("_describe", &describe)
      .def(
          "_open", [](SpanHandle self, int64_t thread) { open_span(*self.p, self.h, thread); },
          "thread"_a = 0)
      .def("_close", [](SpanHandle self) { close_span(*self.p, self.h); })
      .def(
          "_add_to_device",
          [](const Span& self, int64_t start_ns, int64_t end_ns) {
            if (recording) recording->buffer->add_device_span({self, start_ns, end_ns});
          },
          "start_ns"_a, "end_ns"_a);
}

using SeriesTuple = std::tuple<std::string, int64_t, int64_t>;
using EventPair = std::pair<std::string, std::vector<std::string>>;

void start(int folder, nb::bytes header, uintptr_t vitals, std::string warning, int64_t period_ms,
           SeriesTuple spans, SeriesTuple totals, SeriesTuple pulse, std::string host_plane,
           std::string notes_plane, std::string device_line, std::vector<std::string> phase_totals,
           EventPair step, EventPair heartbeat, EventPair open, EventPair entered) {
  if (recording) throw std::logic_error("this process is already recording");
  const auto series = [](const SeriesTuple& given) {
    return SeriesOptions{std::get<0>(given), std::get<1>(given), std::get<2>(given)};
  };
  const auto event = [](const EventPair& given) { return EventSchema{given.first, given.second}; };
  auto buffer = std::make_shared<Buffer>(*reinterpret_cast<Vitals*>(vitals), device_line);
  auto journal =
      Journal::start(buffer, {.folder = folder,
                              .header = {header.c_str(), header.size()},
                              .warning = warning,
                              .period = std::chrono::milliseconds(period_ms),
                              .spans = series(spans),
                              .totals = series(totals),
                              .pulse = series(pulse),
                              .schema = {host_plane, notes_plane, phase_totals, event(step),
                                         event(heartbeat), event(open), event(entered)}});
  recording = new Recording{std::move(buffer), std::move(journal), {}};
}

bool flush() {
  if (!recording) return true;
  const auto journal = recording->journal;
  const nb::gil_scoped_release released;
  return journal->flush(kFlushTimeout);
}

bool stop() {
  const std::unique_ptr<Recording> ended(std::exchange(recording, nullptr));
  if (!ended) return true;
  const nb::gil_scoped_release released;
  return ended->journal->stop(kFlushTimeout);
}

void finish(nb::handle generator, nb::handle value) {
  PyObject* result;
  if (PyIter_Send(generator.ptr(), value.ptr(), &result) == PYGEN_ERROR) throw nb::python_error();
  Py_DECREF(result);
}

uintptr_t map_vitals(int fd) {
  void* address = mmap(nullptr, sizeof(Vitals), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (address != MAP_FAILED) return reinterpret_cast<uintptr_t>(address);
  PyErr_SetFromErrno(PyExc_OSError);
  throw nb::python_error();
}

nb::bytes note_record(std::string_view plane, std::string_view name, const nb::dict& stats,
                      int64_t start_ns, int64_t end_ns) {
  Chunk chunk(plane);
  chunk.begin_notes(start_ns);
  chunk.add_event(name, start_ns, end_ns, to_stats(stats));
  const std::string record = std::move(chunk).finish();
  return nb::bytes(record.data(), record.size());
}

void bind_recording(nb::module_& m) {
  m.def("start", &start, "folder"_a, "header"_a, "vitals"_a, "warning"_a, nb::kw_only(),
        "period_ms"_a, "spans"_a, "totals"_a, "pulse"_a, "host_plane"_a, "notes_plane"_a,
        "device_line"_a, "phase_totals"_a, "step"_a, "heartbeat"_a, "open"_a, "entered"_a);
  m.def("flush", &flush);
  m.def("stop", &stop);
  m.def("active", [] { return recording != nullptr; });
  m.def("step", [] { return recording ? recording->buffer->step() : -1; });
  m.def(
      "note",
      [](std::string name, const nb::dict& stats, bool lasting) {
        Note note{std::move(name), now_ns(), to_stats(stats)};
        if (recording) recording->buffer->add_note(std::move(note), lasting);
      },
      "name"_a, "stats"_a, "lasting"_a = false);
  m.def(
      "detail",
      [](std::string name, const nb::dict& stats, int64_t time_ns) {
        if (recording) recording->buffer->add_detail({std::move(name), time_ns, to_stats(stats)});
      },
      "name"_a, "stats"_a, "time_ns"_a);
  m.def(
      "print_warning",
      [](std::string_view line) {
        if (recording) recording->buffer->add_warning(line);
      },
      "line"_a);
  m.def(
      "enter_collective",
      [](const std::string& group, int64_t seq, std::string name) {
        if (recording) recording->buffer->enter_collective(group, {std::move(name), seq});
      },
      "group"_a, "seq"_a, "name"_a);
  m.def(
      "set_observer",
      [](nb::object observer) {
        if (recording) recording->observer = observer.is_none() ? nb::object() : observer;
      },
      "observer"_a.none());
}

}  // namespace

namespace paceline::spans {

Recording* recording = nullptr;

void open_span(const Span& span, nb::handle object, int64_t thread) try {
  if (recording && recording->buffer->open(span, thread)) observe(object, true);
} catch (const std::bad_alloc&) {  // The span is lost, and the script goes on.
}

void close_span(const Span& span, nb::handle object) try {
  if (recording && recording->buffer->close(span)) observe(object, false);
} catch (const std::bad_alloc&) {
}

Stats to_stats(const nb::dict& stats) {
  Stats converted;
  converted.reserve(stats.size());
  for (const auto [name, value] : stats) {
    converted.push_back({nb::cast<std::string>(name), to_value(value)});
  }
  return converted;
}

}  // namespace paceline::spans

NB_MODULE(spans, m) {
  pthread_atfork(nullptr, nullptr, [] { recording = nullptr; });
  // A script's daemon thread may hold a span at exit. That is no leak worth a warning in the
  // script's output, so leaks are reported only under `python -X dev`.
  nb::set_leak_warnings(nb::cast<bool>(nb::module_::import_("sys").attr("flags").attr("dev_mode")));
  bind_span(m);
  bind_recording(m);
  bind_ledger(m);
  bind_shortcuts(m);
  m.def("finish", &finish, "generator"_a, "value"_a.none());
  m.def("map_vitals", &map_vitals, "descriptor"_a);
  m.def("note_record", &note_record, "plane"_a, "name"_a, "stats"_a, "start_ns"_a, "end_ns"_a);
  m.def("guard_signal_handlers", &guard_signal_handlers, "descriptor"_a, "fatal"_a, "others"_a,
        "install"_a);
}
