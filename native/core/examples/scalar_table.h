// A short cut for the commonest map entry: a known key with one number.
//
// Given the key and the number's size, every other byte of such an entry is fixed:
//
//   0a size  0a key_size key  12 size  kind size  0a size number
//
// So one look-up of those bytes checks the whole structure, and finds the column.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/examples/message.h"
#include "core/examples/varints.h"
#include "core/load.h"

namespace paceline::examples {

inline size_t value_size(Kind kind) { return kind == Kind::kFloat ? 4 : 8; }

class ScalarTable {
 public:
  ScalarTable() = default;
  ScalarTable(const ScalarTable&) = delete;

  // `kind` is kFloat or kInt64.
  void insert(std::string_view key, Kind kind, uint32_t column) {
    if (key.size() > kMaxKeySize) return;
    if (kind == Kind::kFloat) return add_form(key, kind, column, 4);
    for (size_t size = 1; size <= 8; ++size) add_form(key, kind, column, size);
  }

  // Calls `store(column, value)` for each entry from `at` on that has a known form, until it
  // returns false, and returns where the next entry starts.
  template <typename Store>
  const char* read(const char* at, const char* end, Store store) const {
    return kHasFastPext ? read_with<true>(at, end, store) : read_with<false>(at, end, store);
  }

 private:
  static constexpr size_t kFixedBytes = 10;
  static constexpr size_t kMaxKeySize = 100;  // So that every size takes one byte.
  static constexpr size_t kSlotsPerForm = 16;
  static constexpr size_t kMaxChain = 4;  // A form beyond it only loses its short cut.

  struct alignas(64) Form {
    uint64_t head, tail;  // The entry's first eight bytes, and the eight around the key's end.
    uint16_t last;        // The two bytes before the number.
    uint32_t column;
    uint64_t value_bits;
    uint64_t top_bits, continuations;  // A varint's, and what they must be. A float has none.
    const Form* next;                  // In the same slot.
    std::string middle;                // The entry from its ninth byte on.

    bool fits(const char* at, size_t key_size) const {
      if (head != load<uint64_t>(at) || tail != load<uint64_t>(at + key_size) ||
          last != load<uint16_t>(at + key_size + 8)) [[unlikely]] {
        return false;
      }
      if (key_size <= 8) [[likely]] {
        return true;
      }
      for (size_t i = 8; i < key_size; i += 8) {
        if (load<uint64_t>(middle.data() + i - 8) != load<uint64_t>(at + i)) return false;
      }
      return true;
    }
  };

  template <bool kPext, typename Store>
  const char* read_with(const char* at, const char* end, Store store) const {
    const Form* const* const slots = slots_.data();
    const int shift = shift_;
    for (const char* next;; at = next) {
      const size_t key_size = static_cast<uint8_t>(at[3]);
      next = at + 2 + static_cast<uint8_t>(at[1]);
      if (next > end || at + key_size > next) return at;
      const Form* form = slots[hash(load<uint64_t>(at), load<uint64_t>(at + key_size)) >> shift];
      while (form != nullptr && !form->fits(at, key_size)) form = form->next;
      if (form == nullptr) return at;
      const auto word = load<uint64_t>(at + key_size + kFixedBytes);
      if ((word & form->top_bits) != form->continuations) return at;
      const uint64_t bits = word & form->value_bits;
      const uint64_t value = kPext            ? pext(word, form->value_bits)
                             : form->top_bits ? squeeze_varint(bits)
                                              : bits;
      if (!store(form->column, value)) return next;
    }
  }

  static uint64_t hash(uint64_t head, uint64_t tail) { return (head + tail) * 0x9e3779b97f4a7c15; }

  void add_form(std::string_view key, Kind kind, uint32_t column, size_t number_size) {
    std::string run, feature, content, entry;
    wire::put_bytes(run, 1, std::string(number_size, '\0'));
    wire::put_bytes(feature, static_cast<uint32_t>(kind), run);
    wire::put_bytes(content, 1, key);
    wire::put_bytes(content, 2, feature);
    wire::put_bytes(entry, 1, content);
    const char* const key_end = entry.data() + key.size();
    const uint64_t bits = ~uint64_t{0} >> (64 - 8 * number_size);
    const uint64_t top_bits = kind == Kind::kInt64 ? bits & kVarintTopBits : 0;
    forms_.push_back({load<uint64_t>(entry.data()), load<uint64_t>(key_end),
                      load<uint16_t>(key_end + 8), column, bits ^ top_bits, top_bits, top_bits >> 8,
                      nullptr, entry.substr(8)});
    if (forms_.size() * kSlotsPerForm <= slots_.size()) return place(forms_.back());
    --shift_;
    slots_.assign(2 * slots_.size(), nullptr);
    for (Form& form : forms_) place(form);
  }

  void place(Form& form) {
    const Form*& slot = slots_[hash(form.head, form.tail) >> shift_];
    size_t chain = 0;
    for (const Form* other = slot; other != nullptr; other = other->next) ++chain;
    if (chain < kMaxChain) form.next = std::exchange(slot, &form);
  }

  std::deque<Form> forms_;
  std::vector<const Form*> slots_ = std::vector<const Form*>(16);
  int shift_ = 64 - 4;
};

}  // namespace paceline::examples
