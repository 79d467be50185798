// Encodes one chunk of a journal: an XPlane that holds all the metadata it uses.
#pragma once

#include <map>
#include <unordered_map>

#include "core/spans/span.h"

namespace paceline::spans {

class Chunk {
 public:
  explicit Chunk(std::string_view plane_name);

  // Later events go on this line. `start_ns` must be within 100 days of all their times.
  void begin_line(int64_t id, std::string_view name, int64_t start_ns);
  void begin_notes(int64_t start_ns) { begin_line(0, "notes", start_ns); }

  void add_span(const Span& span, int64_t start_ns, int64_t end_ns);
  void add_event(std::string_view name, int64_t start_ns, int64_t end_ns, const Stats& stats);

  size_t events() const { return events_; }

  // Returns the chunk as one TFRecord.
  std::string finish() &&;

 private:
  void end_line();
  uint64_t declare_event(std::string_view name, const Stats& stats);
  uint64_t stat_id(std::string_view name);
  void put_stats(std::string& out, uint32_t field, const Stats& stats, int64_t number = 0);
  void put_event(uint64_t metadata_id, int64_t start_ns, int64_t end_ns, const Stats* stats,
                 int64_t number = 0);

  std::string plane_;
  std::string line_;
  std::string event_metadata_;
  std::string stat_metadata_;
  int64_t line_start_ns_ = 0;
  size_t events_ = 0;
  size_t events_before_line_ = 0;
  std::unordered_map<const Kind*, uint64_t> kind_ids_;
  std::map<std::string, uint64_t, std::less<>> event_ids_;
  std::map<std::string, uint64_t, std::less<>> stat_ids_;
};

}  // namespace paceline::spans
