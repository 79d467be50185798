#include "core/spans/chunk.h"

#include "core/frame.h"
#include "core/wire.h"

// The field numbers are those of xplane.proto.
namespace paceline::spans {
namespace {

constexpr int64_t kPsPerNs = 1000;

// Writes one entry of a map from ids to metadata, both kinds of which start with id and name.
template <typename WriteMore>
void put_metadata(std::string& out, uint32_t field, uint64_t id, std::string_view name,
                  WriteMore write_more) {
  wire::put_message(out, field, [&] {
    wire::put_int(out, 1, id);
    wire::put_message(out, 2, [&] {
      wire::put_int(out, 1, id);
      wire::put_bytes(out, 2, name);
      write_more();
    });
  });
}

}  // namespace

Chunk::Chunk(std::string_view plane_name) { wire::put_bytes(plane_, 2, plane_name); }

void Chunk::begin_line(int64_t id, std::string_view name, int64_t start_ns) {
  end_line();
  line_start_ns_ = start_ns;
  wire::put_int(line_, 1, id);
  wire::put_bytes(line_, 2, name);
  wire::put_int(line_, 3, start_ns);
}

void Chunk::add_span(const Span& span, int64_t start_ns, int64_t end_ns) {
  const Kind& kind = *span.kind;
  auto found = kind_ids_.find(&kind);
  if (found == kind_ids_.end()) {
    found = kind_ids_.emplace(&kind, declare_event(kind.name, kind.stats)).first;
  }
  put_event(found->second, start_ns, end_ns, span.stats.get(), span.number);
}

void Chunk::add_event(std::string_view name, int64_t start_ns, int64_t end_ns, const Stats& stats) {
  auto found = event_ids_.find(name);
  if (found == event_ids_.end()) found = event_ids_.emplace(name, declare_event(name, {})).first;
  put_event(found->second, start_ns, end_ns, &stats);
}

std::string Chunk::finish() && {
  end_line();
  plane_.append(event_metadata_).append(stat_metadata_);
  std::string record;
  append_frame(record, plane_);
  return record;
}

void Chunk::end_line() {
  if (events_ > events_before_line_) wire::put_bytes(plane_, 3, line_);
  events_before_line_ = events_;
  line_.clear();
}

uint64_t Chunk::declare_event(std::string_view name, const Stats& stats) {
  const uint64_t id = kind_ids_.size() + event_ids_.size() + 1;
  put_metadata(event_metadata_, 4, id, name, [&] { put_stats(event_metadata_, 5, stats); });
  return id;
}

uint64_t Chunk::stat_id(std::string_view name) {
  if (const auto found = stat_ids_.find(name); found != stat_ids_.end()) return found->second;
  const uint64_t id = stat_ids_.size() + 1;
  stat_ids_.emplace(name, id);
  put_metadata(stat_metadata_, 5, id, name, [] {});
  return id;
}

void Chunk::put_stats(std::string& out, uint32_t field, const Stats& stats, int64_t number) {
  for (const Stat& stat : stats) {
    wire::put_message(out, field, [&] {
      wire::put_int(out, 1, stat_id(stat.name));
      if (const auto* whole = std::get_if<int64_t>(&stat.value)) {
        wire::put_int(out, 4, *whole);
      } else if (const auto* real = std::get_if<double>(&stat.value)) {
        wire::put_double(out, 2, *real);
      } else if (const auto* text = std::get_if<std::string>(&stat.value)) {
        wire::put_bytes(out, 5, *text);
      } else if (std::holds_alternative<OwnNumber>(stat.value)) {
        wire::put_int(out, 4, number);
      } else {
        wire::put_bytes(out, 6, std::get<Bytes>(stat.value).data);
      }
    });
  }
}

void Chunk::put_event(uint64_t metadata_id, int64_t start_ns, int64_t end_ns, const Stats* stats,
                      int64_t number) {
  ++events_;
  wire::put_message(line_, 4, [&] {
    wire::put_int(line_, 1, metadata_id);
    wire::put_int(line_, 2, (start_ns - line_start_ns_) * kPsPerNs);
    if (end_ns > start_ns) wire::put_int(line_, 3, (end_ns - start_ns) * kPsPerNs);
    if (stats != nullptr) put_stats(line_, 4, *stats, number);
  });
}

}  // namespace paceline::spans
