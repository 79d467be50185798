// Examples and SequenceExamples: the survey, and decoding to every kind and layout of column.
#include "check.h"
#include "core/examples/decoder.h"
#include "core/examples/survey.h"

namespace paceline::fuzz {
namespace {

using namespace examples;

constexpr size_t kMostColumns = 8;

// Checks one level of lists, and returns how many items they hold.
size_t items_of(const Lists& lists, size_t count) {
  CHECK(lists.offsets.size() == 4 * (count + 1));
  const auto offset = [&](size_t list) { return load<int32_t>(lists.offsets.data() + 4 * list); };
  CHECK(offset(0) == 0);
  for (size_t list = 0; list < count; ++list) CHECK(offset(list) <= offset(list + 1));
  for (const uint32_t null : lists.nulls) CHECK(null < count && offset(null) == offset(null + 1));
  return offset(count);
}

// Arrow trusts these sizes and offsets.
void check_column(const Column& column, const ColumnSpec& spec, size_t rows) {
  size_t count = column.rows ? items_of(*column.rows, rows) : rows;
  if (column.steps) count = items_of(*column.steps, count);
  count *= spec.width;
  const size_t size = column.strings ? items_of(*column.strings, count)
                                     : count * (spec.kind == Kind::kFloat ? 4 : 8);
  CHECK(column.values.size() == size);
}

// `sound` says that the survey found nothing malformed, so that the decoder must not either.
// Returns the first column's values, unless a record is refused.
std::optional<std::string> decode(const std::vector<ColumnSpec>& specs, const Payloads& payloads,
                                  bool sound) {
  try {
    const std::vector<Column> columns = Decoder(specs).decode(payloads);
    for (size_t i = 0; i < specs.size(); ++i) check_column(columns[i], specs[i], payloads.size());
    CHECK(sound || !specs[0].list_key);  // Without a list's key, feature lists are not read.
    return std::string(columns[0].values.view());
  } catch (const BadRecord& bad) {
    CHECK(bad.row < payloads.size() && !(sound && bad.malformed));
    return std::nullopt;
  }
}

ColumnSpec spec_of(const Sighting& seen, Layout layout, size_t width) {
  const Kind kind = seen.first_rows[0]   ? Kind::kBytes
                    : seen.first_rows[1] ? Kind::kFloat
                                         : Kind::kInt64;
  return {seen.key, seen.is_list ? std::optional(seen.key) : std::nullopt, kind, layout, width, {}};
}

}  // namespace

void run(std::string_view data) {
  Payloads payloads;
  for (const std::string_view piece : pieces(data)) {
    const auto buffer = buffer_of(piece);
    Payloads one(buffer);
    one.add(buffer->view());
    payloads.extend(one);
  }

  std::vector<Sighting> sightings;
  bool sound = true;
  try {
    sightings = survey(payloads);
  } catch (const BadRecord&) {
    sound = false;
  }
  decode({{"steps", "steps", Kind::kInt64, Layout::kNested, 1, {}},
          {"i", {}, Kind::kInt64, Layout::kFixed, 1, "\x1a\x03\x0a\x01\x07"},
          {"f", {}, Kind::kFloat, Layout::kList, 1, {}},
          {"b", {}, Kind::kBytes, Layout::kList, 1, {}}},
         payloads, sound);
  if (sightings.size() > kMostColumns) sightings.resize(kMostColumns);
  for (const Sighting& seen : sightings) {
    const size_t width = std::max<size_t>(seen.max_values, 1);
    const auto any = spec_of(seen, seen.is_list ? Layout::kNested : Layout::kList, 1);
    const auto exact = spec_of(seen, seen.is_list ? Layout::kList : Layout::kFixed, width);
    // A fixed shape takes short cuts, which must not change the values.
    const auto values = decode({any}, payloads, sound);
    const auto exact_values = decode({exact}, payloads, sound);
    if (seen.is_list && !values) continue;  // A nested column refuses a feature of its name.
    CHECK(!exact_values || exact_values == values);
  }
}

}  // namespace paceline::fuzz
