// One series of a journal: numbered files of bounded size, the oldest of which are deleted.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/descriptor.h"

namespace paceline::spans {

struct Limits {
  int64_t file_bytes;  // A file this large is full.
  int64_t files;       // How many are kept.
};

class Series {
 public:
  // Keeps its own copy of the descriptor `folder`, so the folder may be moved while in use.
  Series(int folder, std::string suffix, Limits limits);

  // Appends `records` whole or not at all, and returns 0 or an errno. A new file first gets
  // `opening`. The last few percent of a disk are left to the training job.
  int append(std::string_view records, std::string_view opening);

 private:
  int begin_file();
  int write_whole(std::string_view bytes);
  std::string name(int64_t number) const;

  const Descriptor folder_;
  const std::string suffix_;
  const Limits limits_;
  Descriptor file_;
  int64_t number_ = -1;
  int64_t size_ = 0;
};

}  // namespace paceline::spans
