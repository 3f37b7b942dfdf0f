/* CRC32C. Polynomials are bit-reflected throughout: bit 31 is x^0. */
#include "bytes.h"

#include <string.h>

#define POLYNOMIAL 0x82f63b78u
#define LANE 1024

typedef uint32_t crc_function(uint32_t crc, const uint8_t *data, size_t size);

static uint32_t byte_table[256];
static crc_function *best;

static uint32_t times_x(uint32_t value, unsigned int power)
{
	while (power--)
		value = value >> 1 ^ (value & 1 ? POLYNOMIAL : 0);
	return value;
}

static uint32_t by_table(uint32_t crc, const uint8_t *data, size_t size)
{
	while (size--)
		crc = crc >> 8 ^ byte_table[(crc ^ *data++) & 0xff];
	return crc;
}

#if defined(__x86_64__)
#include <immintrin.h>
#define HARDWARE __attribute__((target("sse4.2")))
#define HAVE_HARDWARE() __builtin_cpu_supports("sse4.2")
#define CRC_BYTE _mm_crc32_u8
#define CRC_WORD _mm_crc32_u64
#elif defined(__aarch64__) && !defined(__AARCH64EB__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define HARDWARE __attribute__((target("+crc")))
#define HAVE_HARDWARE() (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define CRC_BYTE __crc32cb
#define CRC_WORD __crc32cd
#endif

#ifdef HARDWARE
static uint32_t lane_table[4][256];

static uint64_t word_at(const uint8_t *data)
{
	uint64_t word;

	memcpy(&word, data, sizeof(word));
	return word;
}

/* What crc becomes after LANE zero bytes. */
static uint32_t skip_lane(uint32_t crc)
{
	return lane_table[0][crc & 0xff] ^ lane_table[1][crc >> 8 & 0xff] ^
	       lane_table[2][crc >> 16 & 0xff] ^ lane_table[3][crc >> 24];
}

static void fill_lane_table(void)
{
	for (unsigned int bit = 0; bit < 32; bit++) {
		uint32_t moved = times_x(1u << bit, 8 * LANE);

		for (unsigned int byte = 0; byte < 256; byte++)
			if (byte >> bit % 8 & 1)
				lane_table[bit / 8][byte] ^= moved;
	}
}

/* The instruction takes three cycles but can start every cycle, so run three lanes. */
HARDWARE static uint32_t by_instruction(uint32_t crc, const uint8_t *data, size_t size)
{
	for (; size >= 3 * LANE; data += 3 * LANE, size -= 3 * LANE) {
		uint64_t a = crc, b = 0, c = 0;

		for (size_t at = 0; at < LANE; at += 8) {
			/* The processor does not foresee such short runs: this doubles cold speed. */
			__builtin_prefetch(data + 3 * (LANE + at));
			a = CRC_WORD(a, word_at(data + at));
			b = CRC_WORD(b, word_at(data + at + LANE));
			c = CRC_WORD(c, word_at(data + at + 2 * LANE));
		}
		crc = skip_lane(skip_lane(a) ^ b) ^ c;
	}
	for (; size >= 8; data += 8, size -= 8)
		crc = CRC_WORD(crc, word_at(data));
	while (size--)
		crc = CRC_BYTE(crc, *data++);
	return crc;
}
#endif

#if defined(__x86_64__)
#define STRIDE 256

static uint64_t fold_low, fold_high;

/* Carry-less multiplication moves 16 bytes STRIDE further on without changing the remainder.
 * That folds the input down to its last STRIDE bytes, which the CRC instruction finishes. */
__attribute__((target("avx512f,vpclmulqdq"))) static uint32_t
by_folding(uint32_t crc, const uint8_t *data, size_t size)
{
	if (size < 4 * STRIDE)
		return by_instruction(crc, data, size);

	const __m512i by = _mm512_broadcast_i32x4(_mm_set_epi64x(fold_high, fold_low));
	__m512i sum[STRIDE / 64];

	memcpy(sum, data, STRIDE);
	sum[0] ^= _mm512_maskz_set1_epi32(1, crc);
	for (data += STRIDE, size -= STRIDE; size >= STRIDE; data += STRIDE, size -= STRIDE)
#pragma GCC unroll 4
		for (int i = 0; i < STRIDE / 64; i++)
			sum[i] = _mm512_clmulepi64_epi128(sum[i], by, 0x00) ^
				 _mm512_clmulepi64_epi128(sum[i], by, 0x11) ^
				 _mm512_loadu_si512(data + 64 * i);

	uint8_t folded[STRIDE];

	for (int i = 0; i < STRIDE / 64; i++)
		_mm512_storeu_si512(folded + 64 * i, sum[i]);
	return by_instruction(by_instruction(0, folded, STRIDE), data, size);
}
#endif

__attribute__((constructor)) static void choose(void)
{
	for (unsigned int byte = 0; byte < 256; byte++)
		byte_table[byte] = times_x(byte, 8);
	best = by_table;
#if defined(__x86_64__)
	__builtin_cpu_init();
#endif
#ifdef HARDWARE
	if (HAVE_HARDWARE()) {
		fill_lane_table();
		best = by_instruction;
	}
#endif
#if defined(__x86_64__)
	if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq")) {
		/* A reflected 64 by 32 bit product comes out 33 places along. */
		fold_low = times_x(1u << 31, 8 * STRIDE + 64 - 33);
		fold_high = times_x(1u << 31, 8 * STRIDE - 33);
		best = by_folding;
	}
#endif
}

uint32_t msgr_crc32c(uint32_t crc, const void *data, size_t size)
{
	return ~best(~crc, data, size);
}

uint32_t msgr_crc32c_portable(uint32_t crc, const void *data, size_t size)
{
	return ~by_table(~crc, data, size);
}
