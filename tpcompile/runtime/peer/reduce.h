// Combines one partial result per rank in rank order, in fp32 or wider, and rounds once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace {

// In the order of REDUCTIONS in channel.py.
enum Reduction : uint8_t { SUM, MAX, MIN };

template <class To, class From>
To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
struct Plain {
  using Stored = T;
  static T widen(T x) { return x; }
  static T round(T x) { return x; }
};

struct BFloat16 {
  using Stored = uint16_t;
  static float widen(uint16_t x) { return same_bits<float>(uint32_t(x) << 16); }
  static uint16_t round(float x) {
    uint32_t bits = same_bits<uint32_t>(x);
    return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
};

// By hand, since older compilers have no half type. Its subnormals are the low bits of 0.5 + x in fp32.
struct Float16 {
  using Stored = uint16_t;
  static constexpr uint32_t REBIAS = (127 - 15) << 23, ONE_HALF = 126 << 23;
  static float widen(uint16_t x) {
    uint32_t size = x & 0x7FFF, sign = uint32_t(x & 0x8000) << 16;
    uint32_t tiny = same_bits<uint32_t>(same_bits<float>(ONE_HALF | size) - 0.5f);
    uint32_t normal = (size << 13) + (size >= 0x7C00 ? 2 * REBIAS : REBIAS);
    return same_bits<float>(sign | (size < 0x400 ? tiny : normal));
  }
  static uint16_t round(float x) {
    uint32_t bits = same_bits<uint32_t>(x), size = bits & 0x7FFFFFFF;
    uint32_t tiny = same_bits<uint32_t>(same_bits<float>(size) + 0.5f) - ONE_HALF;
    uint32_t normal = (size - REBIAS + 0xFFF + (size >> 13 & 1)) >> 13;
    uint32_t number = size < REBIAS + (1 << 23) ? tiny : normal < 0x7C00 ? normal : 0x7C00;
    return (bits >> 16 & 0x8000) | (size > 0x7F800000 ? 0x7E00 : number);
  }
};

template <Reduction reduction, class T>
T combined(T a, T b) {
  if (reduction == SUM) return a + b;  // built with -fwrapv
  return (reduction == MAX ? a > b : a < b) || a != a ? a : b;
}

template <class Format, Reduction reduction>
void reduce_as(char* result, const char* const* partials, int ranks, size_t bytes) {
  using Stored = typename Format::Stored;
  constexpr size_t TILE = 1024;
  decltype(Format::widen(0)) total[TILE];
  for (size_t done = 0, count = bytes / sizeof(Stored); done < count; done += TILE) {
    size_t n = count - done < TILE ? count - done : TILE;
    for (int rank = 0; rank < ranks; rank++) {
      const Stored* __restrict partial = reinterpret_cast<const Stored*>(partials[rank]) + done;
      Stored* __restrict out = reinterpret_cast<Stored*>(result) + done;
      if (rank == 0)
        for (size_t i = 0; i < n; i++) total[i] = Format::widen(partial[i]);
      else if (rank < ranks - 1)
        for (size_t i = 0; i < n; i++) total[i] = combined<reduction>(total[i], Format::widen(partial[i]));
      else
        for (size_t i = 0; i < n; i++)
          out[i] = Format::round(combined<reduction>(total[i], Format::widen(partial[i])));
    }
  }
}

// Takes two ranks or more.
using Reducer = void (*)(char* result, const char* const* partials, int ranks, size_t bytes);

template <class Format>
constexpr Reducer BY_REDUCTION[] = {reduce_as<Format, SUM>, reduce_as<Format, MAX>, reduce_as<Format, MIN>};

// In the order of REDUCIBLE in channel.py.
constexpr const Reducer* REDUCERS[] = {
    BY_REDUCTION<Plain<float>>,   BY_REDUCTION<Plain<double>>,  BY_REDUCTION<BFloat16>,
    BY_REDUCTION<Float16>,        BY_REDUCTION<Plain<uint8_t>>, BY_REDUCTION<Plain<int8_t>>,
    BY_REDUCTION<Plain<int32_t>>, BY_REDUCTION<Plain<int64_t>>,
};

}  // namespace
