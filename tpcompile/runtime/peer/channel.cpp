// Drives the protocol: when a rank works, spins, sleeps and wakes others. channel.py calls the C functions.
//
// A rank moves its data inside `start` and `wait`. In between it may be computing, or blocked in another
// library, while a peer needs more of its frames. That peer then wakes the rank's progress thread, which
// otherwise sleeps. So ranks may wait in any order, and that thread runs when a core has just become idle.

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <climits>
#include <mutex>

#include "protocol.h"

namespace {

// Nanoseconds without progress, after which a waiting rank stops spinning, wakes progress threads, and sleeps.
constexpr int64_t SPIN = 5'000, SUMMON = 50'000, YIELD = 1'000'000;
constexpr int64_t SLICE = 100'000'000;  // `wait` returns this often, for signals, timeouts and dead peers

enum Status { DONE, WAITING, MISMATCH };

int64_t now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * int64_t(1'000'000'000) + time.tv_nsec;
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void sleep_on(std::atomic<uint32_t>& word, uint32_t unchanged, const timespec* limit) {
  syscall(SYS_futex, &word, FUTEX_WAIT, unchanged, limit);
}

void ring(std::atomic<uint32_t>& word) {
  word++;
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX);
}

class Channel {
 public:
  Channel(Segment* const* segments, int ranks, int me) : protocol(segments, ranks, me), own(*segments[me]) {
    cpu_set_t cores;
    spin = sched_getaffinity(0, sizeof cores, &cores) == 0 && CPU_COUNT(&cores) < ranks ? 0 : SPIN;
  }

  bool start_thread() {
    sigset_t all, before;  // signals are for Python's threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    auto run = [](void* self) -> void* { return static_cast<Channel*>(self)->make_progress(), nullptr; };
    int error = pthread_create(&progress_thread, nullptr, run, this);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return !error;
  }

  void stop_thread() {
    stopping = true;
    ring(own.summons);
    pthread_join(progress_thread, nullptr);
  }

  uint64_t start(uint64_t code, const char* input, char* output, size_t bytes, const uint64_t* blocks) {
    std::lock_guard guard(lock);
    protocol.enqueue(code, input, output, bytes, blocks);
    work_while_possible();
    leave();
    return protocol.started;
  }

  Status wait(uint64_t ticket) {
    std::lock_guard guard(lock);
    own.away.store(0, std::memory_order_relaxed);
    Status status = work_until(ticket);
    leave();
    return status;
  }

  void describe(Ranks* missing, Mismatch* mismatch) {
    std::lock_guard guard(lock);
    *missing = late, *mismatch = protocol.mismatch;
  }

 private:
  Protocol protocol;
  Segment& own;
  std::mutex lock;
  pthread_t progress_thread;
  std::atomic<bool> stopping{false};
  int64_t spin;
  Ranks late = 0;

  void work_while_possible() {
    while (protocol.advance(protocol.started)) wake_sleepers();
  }

  Status work_until(uint64_t ticket) {
    int64_t began = 0, stalled = 0;
    bool summoned = false;
    while (protocol.finished < ticket) {
      bool moved = protocol.advance(ticket);
      if (moved) wake_sleepers();
      if (protocol.finished >= ticket) break;
      if (protocol.mismatch.rank >= 0) return MISMATCH;
      int64_t time = now();
      if (!began) began = stalled = time;
      if (moved) stalled = time, summoned = false;
      if (time - began >= SLICE) return late = moved ? 0 : protocol.missing, WAITING;
      if (moved) continue;
      if (time - stalled < spin) {
        relax();
      } else if (time - stalled < YIELD) {
        if (time - stalled >= SUMMON && !summoned) summon(protocol.missing), summoned = true;
        sched_yield();
      } else if (sleep(ticket, began + SLICE - time)) {
        stalled = now(), summoned = false;
      }
    }
    return DONE;
  }

  // Says whether there was work after all. With the fences here and in `wake_sleepers`, no wake-up is lost.
  bool sleep(uint64_t ticket, int64_t nanoseconds) {
    uint32_t bell = own.bell;
    own.sleepers = 1;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    bool moved = protocol.advance(ticket);
    if (!moved && protocol.mismatch.rank < 0) {
      summon(~Ranks(0));  // the missing ranks may in turn be missing others
      timespec limit{0, nanoseconds};
      sleep_on(own.bell, bell, &limit);
    }
    own.sleepers = 0;
    if (moved) wake_sleepers();
    return moved;
  }

  void wake_sleepers() {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (int rank = 0; rank < protocol.ranks; rank++) {
      Segment& peer = *protocol.segments[rank];
      if (rank != protocol.me && peer.sleepers.load(std::memory_order_relaxed) && peer.sleepers.exchange(0))
        ring(peer.bell);
    }
  }

  void summon(Ranks ranks) {
    for (int rank = 0; rank < protocol.ranks; rank++)
      if (ranks >> rank & 1 && protocol.segments[rank]->away) ring(protocol.segments[rank]->summons);
  }

  // From here on only the progress thread can do what is unfinished. Sleepers must look again, to learn that.
  void leave() {
    if (protocol.finished == protocol.started) return;
    own.away.store(1, std::memory_order_relaxed);
    wake_sleepers();
  }

  void make_progress() {
    for (;;) {
      uint32_t summons = own.summons;
      if (stopping) return;
      {
        std::lock_guard guard(lock);
        work_while_possible();
        if (protocol.finished == protocol.started) own.away = 0;
      }
      sleep_on(own.summons, summons, nullptr);
    }
  }
};

}  // namespace

extern "C" {

size_t segment_bytes() { return sizeof(Segment); }

int max_ranks() { return MAX_RANKS; }

// Null if no thread can be started.
void* channel_open(void* const* segments, int ranks, int me) {
  auto* channel = new Channel(reinterpret_cast<Segment* const*>(segments), ranks, me);
  if (channel->start_thread()) return channel;
  delete channel;
  return nullptr;
}

void channel_close(void* channel) {
  static_cast<Channel*>(channel)->stop_thread();
  delete static_cast<Channel*>(channel);
}

// Returns a ticket. The input and the output must live until it has been waited for.
uint64_t channel_start(void* channel, uint64_t code, const char* input, char* output, size_t bytes,
                       const uint64_t* blocks) {
  return static_cast<Channel*>(channel)->start(code, input, output, bytes, blocks);
}

int channel_wait(void* channel, uint64_t ticket) { return static_cast<Channel*>(channel)->wait(ticket); }

// Why the last wait did not finish.
void channel_describe(void* channel, uint64_t* missing, void* mismatch) {
  static_cast<Channel*>(channel)->describe(missing, static_cast<Mismatch*>(mismatch));
}
}
