// The structure of Example and SequenceExample messages, read by protobuf's rules: fields come in
// any order and may repeat, repeated messages merge, and unknown fields are skipped.
//
// Everything here throws wire::Malformed, and may read Buffer::kPadding bytes past its input.
#pragma once

#include <cstdint>
#include <deque>
#include <stdexcept>
#include <string>
#include <string_view>

#include "core/load.h"
#include "core/wire_reader.h"

namespace paceline::examples {

// The numbers are those of Feature's fields.
enum class Kind : uint8_t { kNone = 0, kBytes = 1, kFloat = 2, kInt64 = 3 };

const char* name_of(Kind kind);

// A record that cannot be decoded: it is no Example, or it does not fit the columns.
struct BadRecord : std::runtime_error {
  BadRecord(size_t row, bool malformed, const std::string& why)
      : std::runtime_error(why), row(row), malformed(malformed) {}
  size_t row;
  bool malformed;
};

inline constexpr uint32_t kFirstField = wire::tag(1, wire::kLength);
inline constexpr uint32_t kSecondField = wire::tag(2, wire::kLength);

// Calls `visit(bytes)` for each length-delimited field of `message` that has the tag `wanted`.
template <typename Visit>
void for_each_field(std::string_view message, uint32_t wanted, Visit&& visit) {
  for (wire::Reader in(message); !in.done();) {
    const uint32_t tag = in.tag();
    tag == wanted ? static_cast<void>(visit(in.bytes())) : in.skip(tag);
  }
}

// A Feature, reduced to the fields that count: the lists of the kind that was set last.
struct Feature {
  explicit Feature(std::string_view message);

  // Calls `visit(bytes)` for each byte string, or for each run of numbers in packed form.
  template <typename Visit>
  void for_each_run(Visit&& visit) const {
    const uint32_t unpacked = kind == Kind::kFloat   ? wire::tag(1, wire::kFixed32)
                              : kind == Kind::kInt64 ? wire::tag(1, wire::kVarint)
                                                     : kFirstField;
    const auto read_list = [&](std::string_view list) {
      for (wire::Reader in(list); !in.done();) {
        const uint32_t tag = in.tag();
        if (tag == kFirstField) {
          const std::string_view run = in.bytes();
          if (kind == Kind::kFloat && run.size() % 4 != 0) {
            throw wire::Malformed("a list of floats ends inside a value");
          }
          visit(run);
          continue;
        }
        const char* value = in.position();
        in.skip(tag);
        if (tag == unpacked) visit(std::string_view(value, in.position()));
      }
    };
    for_each_field(fields, wire::tag(static_cast<uint32_t>(kind), wire::kLength), read_list);
  }

  // Checks the values and counts them.
  size_t count() const;

  Kind kind = Kind::kNone;
  std::string_view fields;

 private:
  Feature(Kind kind, std::string_view fields) : kind(kind), fields(fields) {}
};

// Most Features are short and have one run. This is true for those, and the run then follows the
// first kShortPrefix bytes. It is not checked yet.
inline constexpr size_t kShortPrefix = 4;
inline bool is_short_feature(std::string_view message, Kind kind) {
  const uint32_t run = message.size() - kShortPrefix;
  const uint32_t prefix = wire::tag(static_cast<uint32_t>(kind), wire::kLength) | 2 << 8 |
                          kFirstField << 16;  // The list's length is two more than the run's.
  return run < 126 && load<uint32_t>(message.data()) == prefix + run * 0x01000100;
}

// True for most sound Features, and for no other.
inline bool is_plain_feature(std::string_view message) {
  // No branch depends on the kind, which cannot be predicted when keys come in any order.
  struct Limits {
    uint8_t size_bits, last_bits;  // Those that must be clear in the size and in the last byte.
    uint8_t size_end;
  };
  static constexpr Limits kByKind[] = {{0, 0, 0}, {0, 0, 126}, {3, 0, 126}, {0, 0x80, 11}};
  const uint8_t kind = message.data()[0] >> 3 & 3;
  if (!is_short_feature(message, static_cast<Kind>(kind))) return false;
  const size_t size = message.size() - kShortPrefix;
  const Limits& limits = kByKind[kind];
  return !((size & limits.size_bits) | (message.back() & limits.last_bits)) &&
         size < limits.size_end;
}

inline bool is_ascii(std::string_view text) {
  uint64_t bits = 0;
  for (; text.size() >= 8; text.remove_prefix(8)) bits |= load<uint64_t>(text.data());
  bits |= load<uint64_t>(text.data()) & ((uint64_t{1} << 8 * text.size()) - 1);
  return (bits & 0x8080808080808080) == 0;
}

// A map entry in its usual form: a key, then a value, and no length of more than one byte.
struct ShortEntry {
  // Returns false if the entry at `at` has another form.
  bool parse(const char* at, const char* end) {
    const auto start = load<uint32_t>(at);
    const size_t size = static_cast<uint8_t>(at[1]), key_size = start >> 24;
    if ((start & 0x00ff80ff) != (kFirstField | kFirstField << 16) || key_size + 4 > size ||
        size + 2 > static_cast<size_t>(end - at) ||
        load<uint16_t>(at + 4 + key_size) != (kSecondField | (size - key_size - 4) << 8))
        [[unlikely]] {
      return false;
    }
    key = {at + 4, key_size};
    value = {at + 6 + key_size, size - key_size - 4};
    next = at + 2 + size;
    return true;
  }

  std::string_view key, value;
  const char* next;
};

// These check a message whose values nobody wants.
void check_feature(std::string_view message);
void check_feature_list(std::string_view message);
void check_key(std::string_view key);

// Reads the entries of Features and FeatureLists.
class MapReader {
 public:
  using Check = void (*)(std::string_view);

  // Calls `visit(key, value)` for each entry, and `check` for values that it drops or merges. The
  // visitor must check the rest. Views stay valid until the next clear().
  template <typename Visit>
  void read(std::string_view map, Check check, Visit&& visit) {
    read(map, check, visit, [](const char* at, const char*) { return at; });
  }

  // The same, but `take(at, end)` may first take any number of entries, and returns where they end.
  template <typename Visit, typename Take>
  void read(std::string_view map, Check check, Visit&& visit, Take&& take) {
    const char* const end = map.data() + map.size();
    for (const char* at = map.data(); (at = take(at, end)) != end;) {
      if (ShortEntry entry; entry.parse(at, end)) [[likely]] {
        visit(entry.key, entry.value);
        at = entry.next;
        continue;
      }
      const Field field = read_any_field({at, end}, check);
      if (field.is_entry) visit(field.key, field.value);
      at = field.end;
    }
  }

  void clear() {
    if (!merged_.empty()) merged_.clear();
  }

 private:
  struct Field {
    const char* end;
    bool is_entry;
    std::string_view key, value;
  };

  Field read_any_field(std::string_view rest, Check check);

  std::deque<std::string> merged_;  // Values that came in several pieces.
};

}  // namespace paceline::examples
