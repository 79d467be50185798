#include "bindings/spans/ledger.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

namespace nb = nanobind;
using namespace nb::literals;

namespace paceline::spans {
namespace {

void close_routes(Ledger& self) {
  const auto closed = std::exchange(self.routes, {});  // Freeing them may run Python.
}

void open_route(nb::pointer_and_handle<Ledger> self, int entry, nb::handle group, nb::handle name,
                nb::object channel, nb::object tally, int64_t adds, int64_t thread, bool on_cpu) {
  const unsigned long ident = PyThread_get_thread_ident();
  const auto is_same = [&](const auto& route) {
    return route->entry == entry && route->ident == ident && route->group == group.ptr() &&
           route->on_cpu == on_cpu && route->name.is_valid() != name.is_none();
  };
  auto& routes = self.p->routes;
  if (routes.size() >= Ledger::kMaxRoutes || std::ranges::any_of(routes, is_same)) return;
  const nb::object counter = channel.attr("counter");
  auto route = std::make_shared<Route>(
      Route{entry, ident, thread, group.ptr(), nb::weakref(group, self.h.attr("close_routes")),
            name.is_none() ? nb::object() : nb::borrow(name), channel, counter, tally,
            nb::cast<Counter*>(counter), nb::cast<Tally*>(tally), adds, on_cpu});
  routes.push_back(std::move(route));
}

}  // namespace

void Ledger::add_work(nb::handle work, nb::handle operations) {
  by_work[nb::weakref(work, by_work.attr("pop"))] = operations;
}

void Ledger::file_latest() {
  if (auto issued = std::exchange(latest, {})) {
    add_work(nb::object(latest_work), nb::make_tuple(std::move(*issued)));
  }
}

void bind_ledger(nb::module_& m) {
  nb::class_<Counter>(m, "Counter")
      .def(nb::init<std::string>(), "group"_a)
      .def_ro("seq", &Counter::seq)
      .def("enter", &Counter::enter, "name"_a);
  nb::class_<Tally>(m, "Tally").def(nb::init<>()).def_rw("expected", &Tally::expected);
  nb::class_<Issued, Span>(m, "Issued")
      .def(
          "__init__",
          [](Issued* self, const Span& like, const nb::dict& stats, nb::object channel) {
            new (self) Issued{{like.kind, std::make_shared<const Stats>(to_stats(stats))}, channel};
          },
          "like"_a, "stats"_a, "channel"_a.none())
      .def_ro("channel", &Issued::channel)
      .def_rw("receiver", &Issued::receiver)
      .def_rw("waited", &Issued::waited)
      .def_rw("polls", &Issued::polls);
  nb::class_<Ledger>(m, "Ledger")
      .def(nb::init<>())
      .def_ro_static("MAX_UNWAITED", &Ledger::kMaxUnwaited)
      .def_prop_rw(
          "inside", [](Ledger&) { return Ledger::inside; },
          [](Ledger&, bool inside) { Ledger::inside = inside; })
      .def_prop_ro("by_work",
                   [](Ledger& self) {
                     self.file_latest();
                     return self.by_work;
                   })
      .def_ro("by_storage", &Ledger::by_storage)
      .def(
          "add_work",
          [](Ledger& self, nb::object work, nb::handle operations) {
            self.file_latest();
            self.add_work(work, operations);
            self.latest_work = work;
          },
          "work"_a, "operations"_a)
      .def("release_work",
           [](Ledger& self) {
             self.file_latest();
             self.latest_work = nb::object();
           })
      .def("open_route", &open_route, "entry"_a, "group"_a, "name"_a.none(), "channel"_a, "tally"_a,
           nb::kw_only(), "adds"_a, "thread"_a, "on_cpu"_a)
      .def("close_routes", [](Ledger& self, nb::args) { close_routes(self); });
}

}  // namespace paceline::spans
