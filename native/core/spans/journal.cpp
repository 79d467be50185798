#include "core/spans/journal.h"

#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <ctime>
#include <future>
#include <utility>

#include "core/spans/own_thread.h"

// docs/formats/journal.md describes what is written here.
namespace paceline::spans {
namespace {

constexpr size_t kMaxLastingBytes = 1 << 20;
constexpr long kPollNs = 10'000'000;
constexpr int kMaxPolls = 70;

std::atomic<pid_t> writer_pid;  // 0 unless a journal is being written.
std::atomic<uint64_t> writes_begun, writes_ended;

// A file that took the number of a closed standard error is marked close-on-exec.
int standard_error() { return fcntl(STDERR_FILENO, F_GETFD) == 0 ? STDERR_FILENO : -1; }

void add_spans(Chunk& chunk, const Timeline& timeline, const std::vector<TimedSpan>& spans) {
  if (spans.empty()) return;
  const auto earliest = std::ranges::min_element(spans, {}, &TimedSpan::start_ns);
  chunk.begin_line(timeline.id(), timeline.name(), earliest->start_ns);
  for (const auto& [span, start_ns, end_ns] : spans) {
    chunk.add_span(span, start_ns, end_ns);
  }
}

}  // namespace

Stats EventSchema::with(std::initializer_list<std::optional<Value>> values) const {
  Stats named;
  for (size_t index = 0; const auto& value : values) {
    if (value) named.push_back({stats.at(index), *value});
    ++index;
  }
  return named;
}

// It lives and dies on the journal's thread, the only one in which its descriptors mean anything.
class Journal::Writer {
 public:
  Writer(Buffer& buffer, JournalOptions options)
      : buffer_(buffer),
        options_(std::move(options)),
        folder_(unshare_descriptors(options_.folder) ? options_.folder
                                                     : fcntl(options_.folder, F_DUPFD_CLOEXEC, 3)),
        stderr_(standard_error()) {}

  void write_pending() {
    try {
      write(buffer_.take(), now_ns());
    } catch (const std::bad_alloc&) {
      fail(ENOMEM);
    }
  }

 private:
  void write(const Pending& pending, int64_t now) {
    Chunk spans(schema_.host_plane), steps(schema_.host_plane);
    std::vector<Note> pulse;
    for (const auto& timeline : pending.timelines) {
      timeline->drain(drained_);
      dropped_ += drained_.dropped;
      if (timeline->id() == kDeviceLine) add_spans(steps, *timeline, take_device_steps());
      add_spans(spans, *timeline, drained_.closed);
      add_steps(steps, *timeline);
      add_open(pulse, timeline->id(), now);
    }
    for (const auto& [group, last] : pending.entered) {
      pulse.push_back(
          {schema_.entered.name, now, schema_.entered.with({group, last.seq, last.name})});
    }

    append(totals_, chunk_of(pending.lasting_notes));
    if (!pending.lasting_notes.empty() && totals_opening_.size() < kMaxLastingBytes) {
      totals_opening_ += chunk_of(pending.lasting_notes).finish();
    }
    append(totals_, chunk_of(pending.notes));
    dropped_ += append(totals_, std::move(steps));
    dropped_ += append(spans_, std::move(spans));
    append(spans_, chunk_of(pending.detail_notes));
    pulse.insert(pulse.begin(), heartbeat(now));
    append(pulse_, chunk_of(pulse));
    print(pending.warnings);
  }

  // A device's steps come as spans, but are kept for as long as the host's.
  std::vector<TimedSpan> take_device_steps() {
    const auto steps = std::ranges::stable_partition(drained_.closed, [&](const TimedSpan& timed) {
      return timed.span.kind->name != schema_.step.name;
    });
    std::vector<TimedSpan> taken(steps.begin(), steps.end());
    drained_.closed.erase(steps.begin(), steps.end());
    return taken;
  }

  void add_steps(Chunk& chunk, const Timeline& timeline) const {
    if (drained_.steps.empty()) return;
    chunk.begin_line(timeline.id(), timeline.name(), drained_.steps.front().start_ns);
    for (const Step& step : drained_.steps) {
      Stats stats = schema_.step.with({1, step.number, step.cpu_wait_ns});
      for (size_t phase = 0; const std::string& total : schema_.phase_totals) {
        const int64_t spent_ns = step.phase_ns.at(phase++);
        if (spent_ns != 0 && !total.empty()) stats.push_back({total, spent_ns});
      }
      chunk.add_event(schema_.step.name, step.start_ns, step.end_ns, stats);
    }
  }

  // `now` may be a little before the start of a span that opened while the buffer was drained.
  void add_open(std::vector<Note>& notes, int64_t line, int64_t now) const {
    const auto add = [&](const std::string& name, int64_t start_ns, Stats stats) {
      const Stats fields = schema_.open.with({name, line, std::max<int64_t>(now - start_ns, 0)});
      stats.insert(stats.end(), fields.begin(), fields.end());
      notes.push_back({schema_.open.name, now, std::move(stats)});
    };
    if (const auto& step = drained_.open_step) {
      add(schema_.step.name, step->start_ns, schema_.step.with({1, step->number}));
    }
    for (const TimedSpan& open : drained_.open) {
      Stats stats = open.span.kind->stats;
      for (Stat& own : open.span.own_stats()) stats.push_back(std::move(own));
      add(open.span.kind->name, open.start_ns, std::move(stats));
    }
  }

  Note heartbeat(int64_t now) const {
    const Vitals& vitals = buffer_.vitals();
    std::optional<Value> idle_ns;
    if (const int64_t progress_ns = vitals.progress_ns.load()) {
      idle_ns = std::max<int64_t>(now - progress_ns, 0);
    }
    const EventSchema& schema = schema_.heartbeat;
    return {schema.name, now, schema.with({vitals.steps.load(), dropped_, idle_ns})};
  }

  Chunk chunk_of(const std::vector<Note>& notes) const {
    Chunk chunk(schema_.notes_plane);
    if (!notes.empty()) chunk.begin_notes(notes.front().time_ns);
    for (const auto& [name, time_ns, stats] : notes) chunk.add_event(name, time_ns, time_ns, stats);
    return chunk;
  }

  // Returns the number of events that were lost.
  size_t append(Series& series, Chunk chunk) {
    const size_t events = chunk.events();
    if (events == 0) return 0;
    const std::string& opening = &series == &totals_ ? totals_opening_ : options_.header;
    const int error = series.append(std::move(chunk).finish(), opening);
    if (error != 0) fail(error);
    return error == 0 ? 0 : events;
  }

  void fail(int error) {
    if (!std::exchange(failed_, true)) print(options_.warning + std::strerror(error) + "\n");
  }

  void print(std::string_view text) const {
    if (text.empty()) return;
    [[maybe_unused]] const auto written = ::write(stderr_.get(), text.data(), text.size());
  }

  Buffer& buffer_;
  const JournalOptions options_;
  const Schema& schema_ = options_.schema;
  const GuardedDescriptor folder_;
  const FileIdentity stderr_;
  Series spans_{folder_, options_.spans};
  Series totals_{folder_, options_.totals};
  Series pulse_{folder_, options_.pulse};
  std::string totals_opening_ = options_.header;  // The header and the lasting notes.
  Drained drained_;
  int64_t dropped_ = 0;
  bool failed_ = false;
};

std::shared_ptr<Journal> Journal::start(std::shared_ptr<Buffer> buffer, JournalOptions options) {
  auto journal = std::make_shared<Journal>(std::move(buffer));
  std::promise<void> has_folder;
  const auto started = has_folder.get_future();
  start_own_thread([journal, options, has_folder = std::move(has_folder)]() mutable {
    Writer writer(*journal->buffer_, options);
    has_folder.set_value();
    journal->run(writer, options.period);
  });
  started.wait();
  return journal;
}

bool Journal::flush(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  const uint64_t ticket = ++flushes_asked_;
  buffer_->wake();
  return wrote_.wait_for(lock, timeout, [&] { return flushes_done_ >= ticket; });
}

bool Journal::stop(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  buffer_->wake();
  return wrote_.wait_for(lock, timeout, [&] { return flushes_done_ == UINT64_MAX; });
}

void Journal::await_write() {
  const uint64_t begun = writes_begun;
  for (int poll = 0; poll < kMaxPolls && writer_pid == getpid() && writes_ended <= begun; ++poll) {
    const timespec pause{0, kPollNs};
    nanosleep(&pause, nullptr);
  }
}

void Journal::run(Writer& writer, std::chrono::milliseconds period) {
  writer_pid = getpid();
  for (bool last = false; !last;) {
    std::unique_lock lock(mutex_);
    last = stopping_;
    const uint64_t ticket = last ? UINT64_MAX : flushes_asked_;
    lock.unlock();
    const uint64_t write = ++writes_begun;
    writer.write_pending();
    writes_ended = write;
    if (last) writer_pid = 0;
    lock.lock();
    flushes_done_ = ticket;
    lock.unlock();
    wrote_.notify_all();
    if (!last) buffer_->wait(period);
  }
}

}  // namespace paceline::spans
