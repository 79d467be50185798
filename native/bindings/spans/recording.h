// What the parts of the module `spans` share.
#pragma once

#include <nanobind/nanobind.h>

#include "core/spans/journal.h"

namespace paceline::spans {

struct Recording {
  std::shared_ptr<Buffer> buffer;
  std::shared_ptr<Journal> journal;
  nanobind::object observer;
};

// Guarded by the GIL. A forked child abandons it, since its locks may be held by absent threads.
extern Recording* recording;

// `object` is the span as Python has it, for the observer. It may be null while there is none.
void open_span(const Span& span, nanobind::handle object, int64_t thread);
void close_span(const Span& span, nanobind::handle object);

Stats to_stats(const nanobind::dict& stats);
void bind_shortcuts(nanobind::module_& m);

}  // namespace paceline::spans
