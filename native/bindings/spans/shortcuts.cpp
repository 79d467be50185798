// Records the plainest collectives and waits at PyTorch's Python entry points. Whatever is not
// plain goes to the hooks' own function, which records the same. See `hooks.torch._entry_points`.
#include <nanobind/stl/string.h>

#include "bindings/spans/ledger.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace paceline::spans {
namespace {

// An attribute's name is made once, as that takes longer than reading the attribute.
#define ATTR(name)                                                 \
  attr([] {                                                        \
    static PyObject* interned = PyUnicode_InternFromString(#name); \
    return nb::handle(interned);                                   \
  }())

PyObject* method_type = nullptr;

nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

int64_t as_int(nb::handle value) { return nb::cast<int64_t>(value); }

nb::object find(const nb::dict& table, nb::handle key) {
  PyObject* found = PyDict_GetItemWithError(table.ptr(), key.ptr());
  if (!found && PyErr_Occurred()) throw nb::python_error();
  return nb::borrow(found);
}

// Returns whether `action` succeeded. Only an interrupt, such as Ctrl-C, reaches the script.
template <typename Action>
bool attempt(Action action, nb::handle on_fault = {}) try {
  action();
  return true;
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw;
  if (on_fault) on_fault(error.value());
  return false;
} catch (const nb::cast_error&) {
  return false;
}

// The fields of `hooks.torch._entry_points.Shared`.
struct Shared {
  nb::object from;
  Ledger& ledger = nb::cast<Ledger&>(from.attr("ledger"));
  nb::object tensor = from.attr("tensor"), has_override = from.attr("has_override");
  nb::object count_modes = from.attr("count_modes"), address_of = from.attr("address_of");
  nb::object strided = from.attr("strided"), describe = from.attr("describe");
  nb::object on_fault = from.attr("on_fault");

  std::string stat(const char* name) const {
    return nb::cast<std::string>(from.attr("stats").attr(name));
  }

  // Whether a call gets straight to the back end with this argument, if that has a device.
  bool is_plain(nb::handle value, bool is_functional) const {
    return value.type().is(tensor) && strided.is(value.ATTR(layout)) &&
           !nb::cast<int>(count_modes()) && !(is_functional && nb::cast<bool>(has_override(value)));
  }
};

// Stands in for `original`, whose hash it has, and the attributes that it lacks itself.
struct Shortcut {
  nb::object original, observed;
  nb::object owner;  // If it is a class, only that class's own instances get this as their method.
  Shared shared;

  // Calls `original` within `span`.
  nb::object timed(const Span& span, int64_t thread, PyObject* args, PyObject* kwargs) const {
    const nb::object object = recording && recording->observer ? nb::cast(span) : nb::object();
    nb::object result;
    try {
      open_span(span, object, thread);
      result = checked(PyObject_Call(original.ptr(), args, kwargs));
    } catch (const nb::python_error&) {
      close_span(span, object);
      throw;
    }
    close_span(span, object);
    return result;
  }
};

struct CallShortcut : Shortcut {
  static constexpr size_t kMaxKnown = 16;

  int entry;
  const Kind* kind;
  size_t group_at, input_at;
  bool is_functional, is_rooted, notes_received;

  struct Plan {
    std::shared_ptr<Route> route;
    Route::Options options;
    std::shared_ptr<const Stats> stats;
    nb::object output;  // Of a method.
  };

  static nb::object only_one(nb::handle tensors) {
    const bool is_list = PyList_CheckExact(tensors.ptr()) && PyList_Size(tensors.ptr()) == 1;
    return nb::borrow(is_list ? PyList_GetItem(tensors.ptr(), 0) : tensors.ptr());
  }

  std::shared_ptr<Route> route_of(nb::handle group, bool on_cpu) const {
    const unsigned long ident = PyThread_get_thread_ident();
    for (const auto& route : shared.ledger.routes) {
      if (route->entry != entry || route->ident != ident || route->on_cpu != on_cpu) continue;
      if (route->group == group.ptr()) return route;
      if (route->name && PyUnicode_CheckExact(group.ptr()) && route->name.equal(group))
        return route;
    }
    return nullptr;
  }

  // It changes nothing that is recorded, so that the hooks can still take the call.
  bool prepare(Plan& plan, const nb::tuple& args, bool has_kwargs) const {
    if (shared.ledger.routes.empty()) return false;
    if (args.size() <= std::max(group_at, input_at) || (has_kwargs && !is_functional)) return false;
    const nb::object input = only_one(args[input_at]);
    if (!shared.is_plain(input, is_functional)) return false;
    const bool on_cpu = nb::cast<bool>(input.ATTR(is_cpu));
    if (!on_cpu && nb::cast<bool>(input.ATTR(is_meta))) return false;
    if (!(plan.route = route_of(args[group_at], on_cpu))) return false;
    if (!is_functional) plan.output = only_one(args[1]);
    plan.options = is_functional ? options_of_function(args, input) : options_of_method(args);
    if (plan.options.is_async) {
      const bool is_full = shared.ledger.by_storage.size() >= Ledger::kMaxUnwaited;
      if (is_full || as_int(plan.route->channel.ATTR(reducing))) return false;
    }
    plan.stats = stats_of(*plan.route, input, plan.options);
    return true;
  }

  Route::Options options_of_method(const nb::tuple& args) const {
    const nb::handle options = args[args.size() - 1];
    return {nb::cast<bool>(options.ATTR(asyncOp)), is_rooted ? as_int(options.ATTR(rootRank)) : 0,
            notes_received ? as_int(args[1].ATTR(nbytes)) : 0};
  }

  Route::Options options_of_function(const nb::tuple& args, nb::handle input) const {
    if (!notes_received) return {.root = is_rooted ? as_int(args[1]) : 0};
    int64_t rows = 0, row_bytes = as_int(input.ATTR(itemsize));
    for (const nb::handle each : args[1]) rows += as_int(each);
    const auto shape = nb::cast<nb::tuple>(input.ATTR(shape));
    for (size_t i = 1; i < shape.size(); ++i) row_bytes *= as_int(shape[i]);
    return {.received_bytes = rows * row_bytes};
  }

  // They must be those that `Collectives._issue` gives.
  std::shared_ptr<const Stats> stats_of(Route& route, nb::handle input,
                                        const Route::Options& options) const {
    const nb::object dtype = input.ATTR(dtype);
    const auto shape = nb::cast<nb::tuple>(input.ATTR(shape));
    for (const auto& known : route.known) {
      bool same =
          known.dtype.is(dtype) && known.options == options && known.shape.size() == shape.size();
      for (size_t i = 0; same && i < known.shape.size(); ++i) {
        same = known.shape[i] == as_int(shape[i]);
      }
      if (same) return known.stats;
    }

    Stats stats = {{group_stat, route.counter->group}, {seq_stat, OwnNumber{}}};
    if (!route.identity) route.identity = std::make_shared<const Stats>(stats);
    if (is_rooted) {
      const nb::object ranks = route.channel.ATTR(ranks);
      stats.push_back({peer_stat, as_int(ranks[nb::int_(options.root)])});
    }
    const int64_t bytes = as_int(input.ATTR(nbytes));
    stats.push_back({bytes_stat, bytes});
    if (notes_received) {
      stats.push_back({received_stat, options.received_bytes});
    } else if (bytes) {
      stats.push_back({shape_stat, nb::cast<std::string>(shared.describe(dtype, shape))});
    }
    if (options.is_async) stats.push_back({async_stat, int64_t{1}});
    Route::Known known{dtype, {}, options, std::make_shared<const Stats>(std::move(stats))};
    for (const nb::handle size : shape) known.shape.push_back(as_int(size));
    if (route.known.size() == kMaxKnown) route.known.pop_back();
    return route.known.emplace_back(std::move(known)).stats;
  }

  nb::object run(Plan& plan, PyObject* args, PyObject* kwargs) const {
    const Route& route = *plan.route;
    const Span call{kind, std::move(plan.stats), route.counter->enter(kind->name)};
    if (route.tally->expected) *route.tally->expected += route.adds;
    nb::object result;
    {
      struct Inside {
        Inside() { Ledger::inside = true; }
        ~Inside() { Ledger::inside = false; }
      } inside;
      result = timed(call, route.thread, args, kwargs);
    }
    if (plan.options.is_async || !result.is_none()) {  // NCCL gives no `Work` for a blocking call.
      Issued issued{{kind, route.identity, call.number}, route.channel};
      attempt([&] { expect(plan, std::move(issued), result); }, shared.on_fault);
    }
    return result;
  }

  void expect(const Plan& plan, Issued issued, const nb::object& result) const {
    Ledger& ledger = shared.ledger;
    if (!plan.options.is_async) {
      ledger.file_latest();
      const nb::object earlier = std::exchange(ledger.latest_work, result);
      ledger.latest = std::move(issued);
      return;
    }
    const nb::object object = nb::cast(std::move(issued));
    const nb::object output = is_functional ? only_one(result) : plan.output;
    if (nb::isinstance(output, shared.tensor))
      ledger.by_storage[shared.address_of(output)] = object;
    if (!is_functional && !result.is_none()) ledger.add_work(result, nb::make_tuple(object));
  }

  std::string group_stat = shared.stat("GROUP"), seq_stat = shared.stat("SEQ");
  std::string bytes_stat = shared.stat("BYTES"), received_stat = shared.stat("RECEIVED_BYTES");
  std::string shape_stat = shared.stat("SHAPE"), async_stat = shared.stat("ASYNC");
  std::string peer_stat = shared.stat("PEER");
};

struct WaitShortcut : Shortcut {
  bool for_tensor;

  struct Plan {
    int64_t thread;
    Span wait;
  };

  bool prepare(Plan& plan, const nb::tuple& args, bool) const {
    Ledger& ledger = shared.ledger;
    const unsigned long ident = PyThread_get_thread_ident();
    const auto route =
        std::ranges::find_if(ledger.routes, [&](const auto& each) { return each->ident == ident; });
    if (route == ledger.routes.end() || args.size() == 0) return false;
    plan.thread = (*route)->thread;
    if (ledger.latest_work.is(args[0])) {
      const auto latest = std::exchange(ledger.latest, {});
      ledger.latest_work.reset();
      if (latest) {
        plan.wait = *latest;
        return true;
      }
    }
    if (for_tensor && !shared.is_plain(args[0], true)) return false;
    const nb::dict& table = for_tensor ? ledger.by_storage : ledger.by_work;
    const nb::object key = for_tensor ? shared.address_of(args[0]) : nb::weakref(args[0]);
    nb::object found = find(table, key);
    if (found && !for_tensor) found = nb::len(found) == 1 ? nb::object(found[0]) : nb::object();
    Issued* issued = found ? nb::cast<Issued*>(found) : nullptr;
    if (!issued || issued->waited || issued->receiver) return false;
    nb::del(table[key]);
    issued->waited = true;
    plan.wait = *issued;
    return true;
  }

  nb::object run(Plan& plan, PyObject* args, PyObject* kwargs) const {
    return timed(plan.wait, plan.thread, args, kwargs);
  }
};

template <typename Bound>
PyObject* call(PyObject* object, PyObject* args, PyObject* kwargs) {
  const Bound& self = *nb::inst_ptr<Bound>(object);
  try {
    typename Bound::Plan plan;
    bool is_plain = false;
    attempt([&] {
      const bool has_kwargs = kwargs && PyDict_Size(kwargs);
      is_plain = self.prepare(plan, nb::borrow<nb::tuple>(args), has_kwargs);
    });
    if (is_plain) return self.run(plan, args, kwargs).release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
  // Other threads call through here. Python ends one at exit by unwinding it without the GIL, so
  // nothing may be left to destroy.
  return PyObject_Call(self.observed.ptr(), args, kwargs);
}

template <typename Bound>
PyObject* as_method(PyObject* object, PyObject* instance, PyObject*) {
  const Bound& self = *nb::inst_ptr<Bound>(object);
  const bool is_ours =
      self.owner.is_none() || (instance && nb::handle(instance).type().is(self.owner));
  PyObject* function = is_ours ? object : self.original.ptr();
  if (!instance) return Py_NewRef(function);
  return PyObject_CallFunctionObjArgs(method_type, function, instance, nullptr);
}

template <typename Bound>
nb::class_<Bound> bind(nb::module_& m, const char* name) {
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(call<Bound>)},
                                {Py_tp_descr_get, reinterpret_cast<void*>(as_method<Bound>)},
                                {0, nullptr}};
  return nb::class_<Bound>(m, name, nb::type_slots(slots), nb::is_weak_referenceable())
      .def("__hash__", [](const Bound& self) { return nb::hash(self.original); })
      .def("__getattr__",
           [](const Bound& self, nb::str name) { return nb::getattr(self.original, name); });
}

}  // namespace

void bind_shortcuts(nb::module_& m) {
  method_type = nb::object(nb::module_::import_("types").attr("MethodType")).release().ptr();
  bind<CallShortcut>(m, "CallShortcut")
      .def(
          "__init__",
          [](CallShortcut* self, nb::object original, nb::object observed, nb::object owner,
             nb::object shared, int entry, const Span& kind, size_t group, size_t input,
             bool is_functional, bool is_rooted, bool notes_received) {
            new (self) CallShortcut{{original, observed, owner, {shared}},
                                    entry,
                                    kind.kind,
                                    group,
                                    input,
                                    is_functional,
                                    is_rooted,
                                    notes_received};
          },
          "original"_a, "observed"_a, "owner"_a.none(), nb::kw_only(), "shared"_a, "entry"_a,
          "kind"_a, "group"_a, "input"_a, "is_functional"_a, "is_rooted"_a, "notes_received"_a);
  bind<WaitShortcut>(m, "WaitShortcut")
      .def(
          "__init__",
          [](WaitShortcut* self, nb::object original, nb::object observed, nb::object owner,
             nb::object shared, bool for_tensor) {
            new (self) WaitShortcut{{original, observed, owner, {shared}}, for_tensor};
          },
          "original"_a, "observed"_a, "owner"_a.none(), nb::kw_only(), "shared"_a, "for_tensor"_a);
}

}  // namespace paceline::spans
