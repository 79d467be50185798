// Each record takes two passes. The first finds each column's Feature, whatever the order of the
// keys. The second goes through the columns in their own order, so its branches are predictable.
// Plain numbers need only the first: see scalar_table.h.
#include "core/examples/decoder.h"

#include <algorithm>
#include <bit>

#include "core/examples/varints.h"

namespace paceline::examples {
namespace {

constexpr size_t kLongRun = 16 << 10;
constexpr size_t kLargeBatch = 4 << 20;
constexpr size_t kCacheLine = 64;
constexpr size_t kMaxTaken = 128;

// A Feature is sound but does not fit its column.
struct Mismatch : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Progress {
  size_t row;
  size_t rows;
  size_t payload_bytes;  // Of all the rows.
};

bool is_number(Kind kind) { return kind == Kind::kFloat || kind == Kind::kInt64; }

bool is_scalar(const ColumnSpec& spec) {
  return spec.layout == Layout::kFixed && spec.width == 1 && is_number(spec.kind);
}

class ColumnBuilder {
 public:
  ColumnBuilder(const ColumnSpec& spec, const Progress& progress)
      : column_{Buffer(is_scalar(spec) ? progress.rows * value_size(spec.kind) : 0), {}, {}, {}},
        spec_(spec),
        progress_(progress) {
    if (spec.kind == Kind::kBytes) start(column_.strings);
    if (spec.layout != Layout::kFixed) start(column_.rows);
    if (spec.layout == Layout::kNested) start(column_.steps);
  }

  // The current record's messages for this column. A null data() means that it has none.
  std::string_view feature, feature_list;

  const ColumnSpec& spec() const { return spec_; }

  // A column of scalars has room for every row from the start, so they can be written in place.
  Buffer& values() { return column_.values; }

  void add_row() {
    const std::string_view steps = std::exchange(feature_list, {});
    const std::string_view own = std::exchange(feature, {});
    std::optional<size_t> count = own.data() ? add_values(own) : std::nullopt;
    if (count && spec_.layout == Layout::kNested) fail("is a feature, not a feature list");
    if (steps.data() && !count) return add_steps(steps);
    if (steps.data()) check_feature_list(steps);
    if (!count && spec_.fallback) {
      count = add_values({spec_.fallback->data(), spec_.fallback->size() - Buffer::kPadding});
    }
    if (spec_.layout != Layout::kFixed) return add_list(*column_.rows, items_in(count));
    if (!count) fail("is missing, and has no default");
    if (*count != spec_.width) fail_count(*count, "");
  }

  Column finish() { return std::move(column_); }

 private:
  // The value of a run that is exactly one varint of at most eight bytes.
  static std::optional<uint64_t> sole_varint(std::string_view run) {
    const auto word = load<uint64_t>(run.data());
    const uint64_t last_bytes = ~word & kVarintTopBits;
    if (last_bytes == 0 || std::countr_zero(last_bytes) + 1u != 8 * run.size()) return {};
    return squeeze_varint(word & (last_bytes ^ (last_bytes - 1)));
  }

  void add_steps(std::string_view list) {
    size_t steps = 0;
    for_each_field(list, kFirstField, [&](std::string_view step) {
      const std::optional<size_t> count = add_values(step);
      if (spec_.layout == Layout::kNested) {
        add_list(*column_.steps, items_in(count));
      } else if (count != spec_.width) {
        fail_count(count.value_or(0), "in each step ");
      }
      ++steps;
    });
    add_list(*column_.rows, steps);
  }

  // Returns how many values the Feature has, or nothing if it has no kind.
  std::optional<size_t> add_values(std::string_view message) {
    if (is_short_feature(message, spec_.kind) && spec_.kind != Kind::kNone &&
        (spec_.kind != Kind::kFloat || message.size() % 4 == 0)) {
      return add_run(message.substr(kShortPrefix));
    }
    const Feature parsed(message);
    if (parsed.kind == Kind::kNone) return std::nullopt;
    if (parsed.kind != spec_.kind) {
      parsed.count();
      fail(std::string("holds ") + name_of(parsed.kind) + ", not " + name_of(spec_.kind));
    }
    size_t count = 0;
    parsed.for_each_run([&](std::string_view run) { count += add_run(run); });
    return count;
  }

  size_t add_run(std::string_view run) {
    Buffer& values = column_.values;
    if (spec_.kind == Kind::kInt64) {
      if (const auto value = sole_varint(run)) return make_room(values, 8), values.push(*value), 1;
      make_room(values, 8 * run.size());
      auto* const first = reinterpret_cast<int64_t*>(values.end());
      const size_t count = decode_varints(run, first) - first;
      values.advance(8 * count);
      return count;
    }
    make_room(values, run.size());
    const bool outgrows_cache = run.size() >= kLongRun && progress_.payload_bytes >= kLargeBatch;
    outgrows_cache ? values.append_uncached(run) : values.append(run);
    if (spec_.kind == Kind::kFloat) return run.size() / 4;
    add_list(*column_.strings, run.size());
    return 1;
  }

  std::optional<size_t> items_in(std::optional<size_t> count) const {
    if (!count || spec_.width == 1) return count;
    if (*count % spec_.width != 0) fail_count(*count, "a multiple of ");
    return *count / spec_.width;
  }

  void start(std::optional<Lists>& lists) const {
    lists.emplace(Lists{Buffer(4 * (progress_.rows + 1)), {}}).offsets.push(int32_t{0});
  }

  void add_list(Lists& lists, std::optional<size_t> size) {
    if (!size) lists.nulls.push_back(lists.offsets.size() / 4 - 1);
    const size_t end = load<int32_t>(lists.offsets.end() - 4) + size.value_or(0);
    if (end > INT32_MAX) fail("passes 2 GiB in one batch: use a smaller batch");
    make_room(lists.offsets, 4);
    lists.offsets.push(static_cast<int32_t>(end));
  }

  void make_room(Buffer& buffer, size_t size) const {
    if (size > buffer.room()) [[unlikely]] {
      grow(buffer, size);
    }
  }

  // Grows to what all the rows will need if they are like those so far, so that the contents
  // seldom move. The payloads' size bounds the guess.
  [[gnu::noinline]] void grow(Buffer& buffer, size_t size) const {
    const size_t needed = buffer.size() + size;
    const bool fixed = spec_.layout == Layout::kFixed && is_number(spec_.kind);
    const size_t row_size =
        fixed ? spec_.width * value_size(spec_.kind) : needed / (progress_.row + 1) * 5 / 4;
    const size_t bound = progress_.payload_bytes * (spec_.kind == Kind::kInt64 ? 8 : 1);
    const size_t guess = std::min(row_size * progress_.rows + 2 * size, bound);
    buffer.reserve(std::max(guess, needed + buffer.size() / 2));
  }

  [[noreturn]] void fail_count(size_t count, const std::string& how) const {
    fail("has " + std::to_string(count) + (count == 1 ? " value" : " values") +
         ", but its shape needs " + how + std::to_string(spec_.width));
  }

  [[noreturn]] void fail(const std::string& why) const {
    throw Mismatch("feature '" + spec_.name + "' " + why);
  }

  Column column_;
  const ColumnSpec& spec_;
  const Progress& progress_;
};

// The columns of scalars, whose usual entries go straight to their place.
class Scalars {
 public:
  Scalars(const ScalarTable& table, std::span<ColumnBuilder> builders)
      : table_(table), builders_(builders), targets_(builders.size()) {
    for (size_t column = 0; column < builders.size(); ++column) {
      const ColumnSpec& spec = builders[column].spec();
      if (!is_scalar(spec)) continue;
      columns_.push_back(column);
      targets_[column] = {builders[column].values().data(), value_size(spec.kind)};
    }
  }

  // Stores the entries from `at` on for as long as they are usual, and returns where they end.
  [[gnu::noinline]] const char* take(const char* at, const char* end, size_t row) {
    // Where the CPU may not run loads ahead of a store whose address is unknown, as is usual in
    // containers and VMs, each entry would wait for the look-up before it. So the stores come last.
    uint64_t values[kMaxTaken];
    uint32_t columns[kMaxTaken];
    size_t count = 0, filled = 0;
    at = table_.read(at, end, [&](uint32_t column, uint64_t value) {
      columns[count] = column, values[count] = value;
      return ++count < kMaxTaken;
    });
    Target* const targets = targets_.data();
    for (size_t i = 0; i < count; ++i) {
      Target& target = targets[columns[i]];
      char* const place = target.values + row * target.value_size;
      filled += std::exchange(target.taken_row, row) != row;
      std::memcpy(place, &values[i], 8);          // A float spills, harmlessly.
      __builtin_prefetch(place + kCacheLine, 1);  // The CPU cannot foresee dozens of columns.
    }
    filled_ += filled;
    return count == kMaxTaken ? take(at, end, row) : at;
  }

  // An entry for `column` came the long way, and replaces any that was taken.
  void supersede(size_t column) {
    targets_[column].taken_row = kNoRow;
    unusual_ |= targets_[column].values != nullptr;
  }

  // Sees to the columns that did not get their value from take().
  void finish_row(size_t row) {
    if (unusual_ || filled_ != columns_.size()) {
      for (const size_t column : columns_) finish_column(column, row);
    }
    unusual_ = false, filled_ = 0;
  }

  void finish(size_t rows) {
    for (const size_t column : columns_) keep_rows(builders_[column], rows);
  }

 private:
  static constexpr size_t kNoRow = SIZE_MAX;

  struct Target {
    char* values = nullptr;
    size_t value_size = 0;
    size_t taken_row = kNoRow;  // The last that got its value from take().
  };

  static void keep_rows(ColumnBuilder& builder, size_t rows) {
    builder.values().resize(rows * value_size(builder.spec().kind));
  }

  void finish_column(size_t column, size_t row) {
    ColumnBuilder& builder = builders_[column];
    if (targets_[column].taken_row != row) {
      keep_rows(builder, row);
      builder.add_row();
      targets_[column].values = builder.values().data();
    } else if (builder.feature.data()) {
      check_feature(std::exchange(builder.feature, {}));
    }
  }

  const ScalarTable& table_;
  std::span<ColumnBuilder> builders_;
  std::vector<size_t> columns_;
  std::vector<Target> targets_;  // By column.
  size_t filled_ = 0;            // How many columns take() has given a value in this row.
  bool unusual_ = false;
};

// Checks the entries from `at` on for as long as they are plain and not among `wanted`, and returns
// where they end.
[[gnu::noinline]] const char* skip_unwanted(const char* at, const char* end,
                                            const KeyTable& wanted) {
  ShortEntry entry;
  while (entry.parse(at, end) && is_plain_feature(entry.value) && is_ascii(entry.key) &&
         wanted.find(entry.key) == KeyTable::kAbsent) {
    at = entry.next;
  }
  return at;
}

// Hands an entry to its column's `slot` and returns the column, or checks it if there is none.
template <std::string_view ColumnBuilder::* slot, MapReader::Check check>
int32_t distribute(std::string_view key, std::string_view value, const KeyTable& keys,
                   std::span<ColumnBuilder> builders) {
  const int32_t column = keys.find(key);
  if (column == KeyTable::kAbsent) return check_key(key), check(value), column;
  const std::string_view earlier = std::exchange(builders[column].*slot, value);
  if (earlier.data() != nullptr) [[unlikely]] {
    check(earlier);  // The last entry of a key wins.
  }
  return column;
}

}  // namespace

Decoder::Decoder(std::vector<ColumnSpec> specs) : specs_(std::move(specs)) {
  int32_t column = 0;
  for (ColumnSpec& spec : specs_) {
    if (spec.width == 0) throw std::invalid_argument("a column's width cannot be 0");
    if (spec.list_key && spec.layout == Layout::kFixed) {
      throw std::invalid_argument("a fixed column cannot take a feature list");
    }
    if (spec.fallback) spec.fallback->append(Buffer::kPadding, '\0');
    if (spec.list_key) feature_lists_.insert(*spec.list_key, column);
    if (is_scalar(spec)) scalars_.insert(spec.name, spec.kind, column);
    features_.insert(spec.name, column++);
  }
}

std::vector<Column> Decoder::decode(const Payloads& payloads) const {
  return decode(payloads.size(), payloads.bytes(), [&]() -> const Payloads& { return payloads; });
}

std::vector<Column> Decoder::decode(size_t rows, size_t bytes,
                                    const std::function<const Payloads&()>& next) const {
  Progress progress{0, rows, bytes};
  std::vector<ColumnBuilder> builders;
  builders.reserve(specs_.size());
  std::vector<ColumnBuilder*> others;
  for (const ColumnSpec& spec : specs_) {
    builders.emplace_back(spec, progress);
    if (!is_scalar(spec)) others.push_back(&builders.back());
  }
  Scalars scalars(scalars_, builders);

  const auto take_usual = [&](const char* at, const char* end) {
    for (const char* start = nullptr; at != start && at != end;) {
      start = others.size() == builders.size() ? at : scalars.take(at, end, progress.row);
      at = start == end ? end : skip_unwanted(start, end, features_);
    }
    return at;
  };
  const auto on_feature = [&](std::string_view key, std::string_view value) {
    const int32_t column =
        distribute<&ColumnBuilder::feature, check_feature>(key, value, features_, builders);
    if (column != KeyTable::kAbsent) scalars.supersede(column);
  };
  const auto on_list = [&](std::string_view key, std::string_view value) {
    distribute<&ColumnBuilder::feature_list, check_feature_list>(key, value, feature_lists_,
                                                                 builders);
  };

  MapReader reader;
  try {
    for (std::span<const std::string_view> piece; progress.row < rows; piece = piece.subspan(1)) {
      if (piece.empty()) piece = next().views();
      for (wire::Reader in(piece.front()); !in.done();) {
        const uint32_t tag = in.tag();
        if (tag == kFirstField) {
          reader.read(in.bytes(), check_feature, on_feature, take_usual);
        } else if (tag == kSecondField && !feature_lists_.empty()) {
          reader.read(in.bytes(), check_feature_list, on_list);
        } else {
          in.skip(tag);
        }
      }
      scalars.finish_row(progress.row);
      for (ColumnBuilder* builder : others) builder->add_row();
      reader.clear();
      ++progress.row;
    }
  } catch (const wire::Malformed& error) {
    throw BadRecord(progress.row, true, error.what());
  } catch (const Mismatch& error) {
    throw BadRecord(progress.row, false, error.what());
  }

  scalars.finish(progress.rows);
  std::vector<Column> columns;
  columns.reserve(builders.size());
  for (ColumnBuilder& builder : builders) columns.push_back(builder.finish());
  return columns;
}

}  // namespace paceline::examples
