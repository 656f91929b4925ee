/* Every PTX register is a u64 that holds bits. These give them a type, and take it away again. */
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef uint8_t u8, b8;
typedef uint16_t u16, b16;
typedef uint32_t u32, b32;
typedef uint64_t u64, b64;
typedef unsigned __int128 u128, b128;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;
typedef _Bool pred;

static inline float as_f32(u64 bits) { u32 low = bits; float x; memcpy(&x, &low, 4); return x; }
static inline double as_f64(u64 bits) { double x; memcpy(&x, &bits, 8); return x; }
static inline u64 bits_f32(float x) { u32 bits; memcpy(&bits, &x, 4); return bits; }
static inline u64 bits_f64(double x) { u64 bits; memcpy(&bits, &x, 8); return bits; }

static inline float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? 0 * x : x; }

static inline float rounded_down(double x) {
  float nearest = x;
  return nearest <= x ? nearest : nextafterf(nearest, -INFINITY);
}

/* prmt: each nibble of the selector picks a byte, or with its top bit that byte's sign. */
static inline u32 permute(u32 low, u32 high, u32 selector) {
  u32 result = 0;
  for (int k = 0; k < 4; k++) {
    u32 nibble = selector >> 4 * k;
    u8 byte = (nibble & 4 ? high : low) >> 8 * (nibble & 3);
    if (nibble & 8) byte = byte & 0x80 ? 0xff : 0;
    result |= (u32)byte << 8 * k;
  }
  return result;
}
