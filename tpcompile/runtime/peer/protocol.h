// Collectives as streams of frames. A rank writes frames only into its own segment, and its peers read them.
//
// Each segment has two rings: one for inputs, and one for the totals of a two-shot all-reduce. A frame is
// published by its stamp, and its slot is reused once every peer has released it. Nothing here blocks.
#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <vector>

#include "reduce.h"

namespace {

constexpr int MAX_RANKS = 64, SLOTS = 16, LINE = 64;
constexpr size_t FRAME_BYTES = 256 << 10, ONE_SHOT_BYTES = 32 << 10;

enum Kind : uint8_t { ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, ALL_TO_ALL };  // as KINDS in channel.py
enum Ring { INPUTS, TOTALS };
using Ranks = uint64_t;  // a bit for each

// What the ranks must agree on. `code` is kind | reduction << 4 | dtype << 8.
struct Signature {
  uint64_t code, bytes;
};

struct Frame {
  std::atomic<uint64_t> stamp;  // its number in the ring's stream, from 1
  uint64_t code, frames;        // these and `bytes` are set in the first frame of a call
  uint64_t bytes[MAX_RANKS];    // of the input; in an all-to-all, of each rank's block
  alignas(LINE) char data[FRAME_BYTES];
};

// All zeros is the initial state.
struct Segment {
  alignas(LINE) std::atomic<uint64_t> released[2][MAX_RANKS];  // frames read, of each peer
  alignas(LINE) std::atomic<uint32_t> bell, sleepers;          // these four belong to channel.cpp
  alignas(LINE) std::atomic<uint32_t> summons, away;
  Frame rings[2][SLOTS];
};

struct Span {
  size_t start, bytes;
  Span piece(size_t number, size_t size) const {
    size_t skipped = std::min(number * size, bytes);
    return {start + skipped, std::min(size, bytes - skipped)};
  }
};

struct Call {
  uint64_t code;
  const char* input;
  char* output;
  size_t bytes;                           // of the input
  std::vector<Span> outgoing, incoming;   // of an all-to-all
  bool two_shot, same_for_all;            // whether every peer reads the same bytes
  size_t share, cell, frames;             // the longest block, and how much of each block a frame holds
  size_t posted, read, collected;         // frames
  Kind kind() const { return Kind(code & 15); }
};

struct Mismatch {
  int64_t rank = -1;
  Signature ours, theirs;
};

class Protocol {
 public:
  Protocol(Segment* const* segments, int ranks, int me) : ranks(ranks), me(me) {
    std::copy_n(segments, ranks, this->segments);
  }

  const int ranks, me;
  Segment* segments[MAX_RANKS];
  uint64_t started = 0, finished = 0;  // calls finish in the order of their starts
  Mismatch mismatch;

  // `blocks` has the bytes that an all-to-all sends to each rank, and then those that it receives.
  void enqueue(uint64_t code, const char* input, char* output, size_t bytes, const uint64_t* blocks) {
    Call& call = calls.emplace_back(Call{code, input, output, bytes});
    // Between two ranks a second shot would move no fewer bytes.
    call.two_shot = call.kind() == ALL_REDUCE && ranks > 2 && bytes > ONE_SHOT_BYTES;
    call.same_for_all = call.kind() == ALL_GATHER || (call.kind() == ALL_REDUCE && !call.two_shot);
    call.cell = call.same_for_all ? FRAME_BYTES : FRAME_BYTES / ranks / LINE * LINE;
    if (call.kind() == ALL_TO_ALL) {
      call.outgoing = spans(blocks), call.incoming = spans(blocks + ranks);
      call.share = *std::max_element(blocks, blocks + ranks);
    } else if (call.two_shot) {
      call.share = parts(parts(bytes, ranks), LINE) * LINE;
    } else {
      call.share = call.same_for_all ? bytes : bytes / ranks;
    }
    call.frames = std::max<size_t>(1, parts(call.share, call.cell));
    started++;
  }

  // Moves a frame at most at each stage, and says whether any moved. Reads only for calls up to `ticket`.
  bool advance(uint64_t ticket) {
    missing = 0;
    if (mismatch.rank >= 0) return false;
    bool moved = posting < started && post(at(posting));
    if (posting >= ticket) missing = 0;
    moved |= reading < ticket && read(at(reading));
    if (finished < started && calls.front().two_shot) moved |= collect(calls.front());
    while (finished < std::min(posting, reading) && is_collected(calls.front())) {
      calls.pop_front(), finished++;
      moved = true;
    }
    return moved;
  }

  Ranks missing = 0;  // what the last `advance` could not go on without

 private:
  std::deque<Call> calls;
  uint64_t posting = 0, reading = 0;  // the calls that these stages have reached
  uint64_t written[2] = {}, writable[2] = {}, seen[2][MAX_RANKS] = {};
  size_t frames_of[MAX_RANKS];  // in the call being read

  Call& at(uint64_t number) { return calls[number - finished]; }
  static size_t parts(size_t total, size_t part) { return (total + part - 1) / part; }
  static bool is_collected(const Call& call) { return !call.two_shot || call.collected == call.frames; }

  std::vector<Span> spans(const uint64_t* sizes) const {
    std::vector<Span> result(ranks);
    for (size_t rank = 0, start = 0; rank < result.size(); start += sizes[rank++])
      result[rank] = {start, sizes[rank]};
    return result;
  }

  // The part of the input that `rank` reads.
  static Span block_for(const Call& call, int rank) {
    if (call.kind() == ALL_TO_ALL) return call.outgoing[rank];
    return Span{0, call.bytes}.piece(call.same_for_all ? 0 : rank, call.share);
  }

  Frame* free_frame(Ring ring) {
    if (written[ring] == writable[ring]) {
      uint64_t oldest = written[ring];
      for (int rank = 0; rank < ranks; rank++) {
        if (rank == me) continue;
        uint64_t released = segments[rank]->released[ring][me].load(std::memory_order_acquire);
        if (released + SLOTS == written[ring]) missing |= Ranks(1) << rank;
        oldest = std::min(oldest, released);
      }
      writable[ring] = oldest + SLOTS;
    }
    return written[ring] < writable[ring] ? &segments[me]->rings[ring][written[ring] % SLOTS] : nullptr;
  }

  void publish(Ring ring, Frame* frame) { frame->stamp.store(++written[ring], std::memory_order_release); }
  Frame& next_from(Ring ring, int rank) { return segments[rank]->rings[ring][seen[ring][rank] % SLOTS]; }

  void release(Ring ring, int rank) {
    segments[me]->released[ring][rank].store(++seen[ring][rank], std::memory_order_release);
  }

  template <class Expected>
  bool have_arrived(Ring ring, Expected expected) {
    Ranks late = 0;
    for (int rank = 0; rank < ranks; rank++)
      if (rank != me && expected(rank) &&
          next_from(ring, rank).stamp.load(std::memory_order_acquire) != seen[ring][rank] + 1)
        late |= Ranks(1) << rank;
    missing |= late;
    return !late;
  }

  bool post(Call& call) {
    Frame* frame = free_frame(INPUTS);
    if (!frame) return false;
    if (call.posted == 0) {
      frame->code = call.code, frame->frames = call.frames, frame->bytes[0] = call.bytes;
      for (size_t rank = 0; rank < call.outgoing.size(); rank++)
        frame->bytes[rank] = call.outgoing[rank].bytes;
    }
    for (int rank = 0; rank < (call.same_for_all ? 1 : ranks); rank++) {
      Span piece = block_for(call, rank).piece(call.posted, call.cell);
      if (piece.bytes && (call.same_for_all || rank != me))
        memcpy(frame->data + rank * call.cell, call.input + piece.start, piece.bytes);
    }
    publish(INPUTS, frame);
    posting += ++call.posted == call.frames;
    return true;
  }

  bool agrees_with_peers(const Call& call) {
    for (int rank = 0; rank < ranks; rank++) {
      frames_of[rank] = call.frames;
      if (rank == me) continue;
      const Frame& first = next_from(INPUTS, rank);
      Signature ours{call.code, call.kind() == ALL_TO_ALL ? call.incoming[rank].bytes : call.bytes};
      Signature theirs{first.code, first.bytes[(first.code & 15) == ALL_TO_ALL ? me : 0]};
      if (ours.code != theirs.code || ours.bytes != theirs.bytes) {
        mismatch = {rank, ours, theirs};
        return false;
      }
      frames_of[rank] = first.frames;
    }
    return true;
  }

  bool read(Call& call) {
    auto sends_more = [&](int rank) { return call.read == 0 || call.read < frames_of[rank]; };
    if (!have_arrived(INPUTS, sends_more) || (call.read == 0 && !agrees_with_peers(call))) return false;
    Span mine = block_for(call, me).piece(call.read, call.cell);
    const char* sources[MAX_RANKS];
    for (int rank = 0; rank < ranks; rank++)
      sources[rank] = next_from(INPUTS, rank).data + (call.same_for_all ? 0 : me * call.cell);
    sources[me] = call.input + mine.start;
    if (call.kind() == ALL_GATHER || call.kind() == ALL_TO_ALL) {
      for (int rank = 0; rank < ranks; rank++) {
        Span target = call.kind() == ALL_TO_ALL ? call.incoming[rank] : Span{rank * call.bytes, call.bytes};
        copy_out(call, target.piece(call.read, call.cell), sources[rank]);
      }
    } else if (!reduce(call, mine, sources)) {
      return false;
    }
    for (int rank = 0; rank < ranks; rank++)
      if (rank != me && sends_more(rank)) release(INPUTS, rank);
    reading += ++call.read == *std::max_element(frames_of, frames_of + ranks);
    return true;
  }

  bool reduce(Call& call, Span mine, const char* const* partials) {
    Reducer reducer = REDUCERS[call.code >> 8][call.code >> 4 & 15];
    if (!call.two_shot) {
      reducer(call.output + call.read * call.cell, partials, ranks, mine.bytes);
      return true;
    }
    Frame* frame = free_frame(TOTALS);
    if (!frame) return false;
    reducer(frame->data, partials, ranks, mine.bytes);
    publish(TOTALS, frame);
    copy_out(call, mine, frame->data);
    return true;
  }

  bool collect(Call& call) {
    if (call.collected == call.read || !have_arrived(TOTALS, [](int) { return true; })) return false;
    for (int rank = 0; rank < ranks; rank++) {
      if (rank == me) continue;
      copy_out(call, block_for(call, rank).piece(call.collected, call.cell), next_from(TOTALS, rank).data);
      release(TOTALS, rank);
    }
    call.collected++;
    return true;
  }

  static void copy_out(const Call& call, Span target, const char* source) {
    if (target.bytes) memcpy(call.output + target.start, source, target.bytes);
  }
};

}  // namespace
